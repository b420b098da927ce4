entry: awkward.main
steps: 4
cases: null
checkpoint: {every: 2, keep: all}
tensorboard: false
