# @package _global_
# dialog_lm, small enough for two CPU cores.
epochs: 3
batch_size: 16
micro_batch_size: 4

data:
  held_out: 0.1

tokenizer:
  vocabulary: 1024
  characters: 10_000_000

model: {depth: 2, width: 128, heads: 4, context: 128, turns: 16, dropout: 0.0}

optimizer:
  lr: 3.0e-3
  final_lr: 1.0e-4
  warmup_steps: 50
  weight_decay: 0.1
  clip: 1.0

evaluation:
  every: 250

samples:
  new_tokens: 80

checkpoint:
  every: 100
