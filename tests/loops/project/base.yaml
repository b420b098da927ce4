entry: killable.main
program: ???
nproc: 1
tensorboard: false
checkpoint: {every: 3, keep: 2}
