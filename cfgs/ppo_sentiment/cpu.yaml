# @package _global_
# ppo_sentiment, small enough for two CPU cores.
steps: 28
batch_size: 32
micro_batch_size: 16

policy:
  tuned_layers: 2
  new_tokens: 12

updates:
  passes: 2
  per_pass: 2
  micro_batch_size: 8

optimizer:
  lr: 1.0e-4
  value_lr: 1.0e-3
  clip: 1.0

evaluation:
  every: 0
  episodes: 128

checkpoint:
  every: 10
