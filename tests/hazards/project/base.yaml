entry: ???
device: cpu
nproc: 1
tensorboard: false
steps: 8
own: 1
way: null
