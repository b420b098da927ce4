entry: ???
backend: fsdp
nproc: 2
tensorboard: false
