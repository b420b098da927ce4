# @package _global_
# mipnerf_dyn, small enough for two CPU cores.
steps: 500
batch_size: 256
micro_batch_size: 64
background: random

data:
  object_repeats: 8

model:
  intervals: 16
  train_coarse: false
  octaves: 7
  field: {depth: 4, width: 64, view_dependent: false}
  warp_net: {depth: 3, width: 48, position_octaves: 4, time_octaves: 4}

# DeepSpeed cuts matrices into flat pieces, which SOAP cannot step.
optimizer_under: {deepspeed: adam}

optimizer:
  name: ${oc.select:optimizer_under.${backend},soap}
  lr: 1.4e-2
  final_lr: 1.0e-4
  decay: linear
  warmup_steps: 25
  warp_lr_factor: 0.4

evaluation:
  every: 250
  chunk_size: 512
  animation_frames: 24

checkpoint:
  every: 100
