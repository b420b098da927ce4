entry: uneven.main
steps: 4
# With false, the program uses only what the first release had.
new_features: true
checkpoint: {every: 2, keep: 9}
tensorboard: false
