entry: weighed.main
steps: 2
muon: false
tensorboard: false
