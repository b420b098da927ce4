# @package _global_
# mipnerf_dyn, small enough for two CPU cores.
steps: 1000
batch_size: 256
micro_batch_size: 64
background: random

model:
  intervals: 24
  octaves: 7
  field: {depth: 4, width: 64, view_dependent: false}
  warp_net: {depth: 3, width: 48, position_octaves: 4, time_octaves: 4}

optimizer:
  lr: 1.0e-2
  final_lr: 1.0e-3
  warmup_steps: 50
  warp_lr_factor: 0.2

evaluation:
  every: 500
  chunk_size: 512
  animation_frames: 24

checkpoint:
  every: 100
