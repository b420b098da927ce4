# @package _global_
# mipnerf_pose, small enough for two CPU cores.
steps: 500
batch_size: 4  # views, each a micro-batch
rays_per_view: 64
background: per_ray

model:
  intervals: 16
  octaves: 6
  field: {depth: 4, width: 64}

snarf:
  net: {depth: 2, width: 32, octaves: 2}
  nearest_bones: 2
  solver: {steps: 6, tolerance: 3.0e-3}

optimizer:
  lr: 1.0e-2
  final_lr: 1.0e-3
  warmup_steps: 50
  encoder_lr_factor: 0.5

evaluation:
  every: 250
  views: 10
  chunk_size: 1024

checkpoint:
  every: 100
