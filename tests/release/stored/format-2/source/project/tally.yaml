entry: tally.main
device: cpu
steps: 6
tensorboard: false
