entry: fit.main
device: cpu
nproc: 1
tensorboard: false
steps: 12
checkpoint:
  every: 4
  keep: 5
