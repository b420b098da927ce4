entry: adapting.parent
device: cpu
nproc: 1
tensorboard: false
# For each learner, its form in the parent and in the child.
pairs:
  lora: [plain, lora]
  saved: [plain, saved]
  vera: [plain, vera]
  ia3: [plain, ia3]
  both_saved: [saved, saved]
  both_pissa: [pissa, pissa]
  both_tied: [tied, tied]
  untied: [tied, plain]
  unwrapped: [head_alone, plain]
  pissa: [plain, pissa]
  olora: [plain, olora]
  dora: [plain, dora]
  prompt: [plain, prompt]
  tokens: [plain, tokens]
  normed: [plain, normed]
  pruned: [plain, pruned]
  tied: [plain, tied]
