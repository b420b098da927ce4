entry: plain.main
device: cpu
nproc: 2
workers: 1
tensorboard: false
steps: 6
lose: null
