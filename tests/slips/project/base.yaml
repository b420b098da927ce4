entry: ???
device: cpu
nproc: 1
tensorboard: false
steps: 12
lr: 0.02
