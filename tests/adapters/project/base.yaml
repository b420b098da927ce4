entry: ???
case: plain
device: cpu
tensorboard: false
