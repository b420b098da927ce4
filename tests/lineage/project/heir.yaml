entry: heir.main
device: cpu
nproc: 1
tensorboard: false
steps: 12
lr: 0.05
optimizer:
  lr: ${lr}
width: 6
classes: 2
form: plain
name: model
checkpoint:
  every: 4
  keep: all
