entry: awkward.main
steps: 2
cases: null
checkpoint: {every: 1, keep: all}
tensorboard: false
