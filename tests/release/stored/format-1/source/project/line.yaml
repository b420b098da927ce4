entry: line.main
lr: 0.1
steps: 4
tensorboard: false
checkpoint: {every: 2, keep: 2}
