# @package _global_
# mipnerf_dyn with mip-NeRF's published field and schedule, and nerfacc's warp. Needs GPUs.
steps: 1000000
batch_size: 4096
micro_batch_size: 512  # work for up to 8 ranks
background: white

model:
  intervals: 128
  octaves: 16
  field: {depth: 8, width: 256, view_dependent: true}
  warp_net: {depth: 4, width: 64, position_octaves: 4, time_octaves: 4}

optimizer:
  lr: 5.0e-4
  final_lr: 5.0e-6
  warmup_steps: 2500
  warp_lr_factor: 1.0

evaluation:
  every: 50000
  chunk_size: 4096
  animation_frames: 60

checkpoint:
  every: 5000
