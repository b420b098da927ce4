# A mip-NeRF of a moving scene. toolkit/experiments/mipnerf_dyn/README.md explains each key.
defaults:
  - size: cpu
  - mipnerf_dyn: ${size}
  - _self_

entry: toolkit.experiments.mipnerf_dyn.main

compile: false  # true trains with torch.compile; see docs/guides/gpus.md

data:
  root: null  # a NeRF-synthetic, D-NeRF, instant-ngp or nerfstudio folder; null generates a scene
  downscale: 1

model:
  warp: true

evaluation:
  split: val

checkpoint:
  best_metric: val/psnr
  best_mode: max
