entry: mover.main
device: cpu
nproc: 1
steps: 12
update_every: 1
tensorboard: false
checkpoint:
  every: 4
