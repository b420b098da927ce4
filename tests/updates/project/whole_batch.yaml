entry: whole_batch.main
precision: fp64
tensorboard: false
