# A mip-NeRF driven by a skeleton's pose. toolkit/experiments/mipnerf_pose/README.md explains each key.
defaults:
  - size: cpu
  - mipnerf_pose: ${size}
  - _self_

entry: toolkit.experiments.mipnerf_pose.main

compile: false  # true trains with torch.compile; see docs/guides/gpus.md

pos_enc: snarf  # snarf, narf or blind

data:
  root: null  # a subject in TAVA's animal format; null generates one
  downscale: 1

model:
  world_dist: 0.3  # fits the generated figure. TAVA's hare takes 0.1, its wolf 0.2.
  shading: none  # none, implicit or implicit_AO

snarf:
  cano_dist: 0.3  # hare 0.063, wolf 0.15
  offsets: false
  bone_loss: 1.0
  offset_loss: 0.1

evaluation:
  split: val_ood

checkpoint:
  best_metric: val/psnr
  best_mode: max
