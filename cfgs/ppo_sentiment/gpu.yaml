# @package _global_
# ppo_sentiment, for one to eight GPUs.
steps: 200
batch_size: 256
micro_batch_size: 32

policy:
  tuned_layers: 6
  new_tokens: 24

updates:
  passes: 4
  per_pass: 2
  micro_batch_size: 16

optimizer:
  lr: 2.0e-5
  value_lr: 3.0e-4
  clip: 1.0

evaluation:
  every: 20
  episodes: 512

checkpoint:
  every: 20
