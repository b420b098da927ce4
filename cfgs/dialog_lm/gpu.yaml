# @package _global_
# dialog_lm at the size of GPT-2 small, for one to eight GPUs and a large corpus.
epochs: 3
batch_size: 128
micro_batch_size: 16

data:
  held_out: 0.01

tokenizer:
  vocabulary: 32768
  characters: 500_000_000

model: {depth: 12, width: 768, heads: 12, context: 1024, turns: 64, dropout: 0.1}

optimizer:
  lr: 6.0e-4
  final_lr: 6.0e-5
  warmup_steps: 1000
  weight_decay: 0.1
  clip: 1.0

evaluation:
  every: 1000

samples:
  new_tokens: 200

checkpoint:
  every: 1000
