entry: tuned.main
device: cpu
steps: 12
nproc: 1
width: 2048
tensorboard: false
checkpoint:
  every: 2
