# @package _global_
# mipnerf_pose at TAVA's published size, with the batch that it has on four GPUs.
steps: 300000
batch_size: 4  # views, each a micro-batch: work for up to 4 ranks
rays_per_view: 1024
background: per_view
workers: 2  # every view is decoded when it is drawn

model:
  intervals: 64
  octaves: 10
  field: {depth: 8, width: 256}

snarf:
  net: {depth: 4, width: 128, octaves: 4}
  nearest_bones: 5
  solver: {steps: 50, tolerance: 1.0e-5}

optimizer:
  lr: 5.0e-4
  final_lr: 5.0e-6
  warmup_steps: 2500
  encoder_lr_factor: 1.0

evaluation:
  every: 20000
  views: 50
  chunk_size: 4096

checkpoint:
  every: 5000
