# Pre-train a transformer on multi-turn dialogue. toolkit/experiments/dialog_lm/README.md explains each key.
defaults:
  - size: cpu
  - dialog_lm: ${size}
  - _self_

entry: toolkit.experiments.dialog_lm.main

compile: false  # true trains with torch.compile; see docs/guides/gpus.md

steps: null  # null trains for `epochs`

data:
  root: null  # a .json, .jsonl or .txt file, or a folder of them; null generates a corpus

samples:
  prompt: null  # a first turn, such as "ROMEO: Who is there?"; null takes them from held-out dialogues
  count: 4
  temperature: 0.7

checkpoint:
  best_metric: val/loss
  best_mode: min
