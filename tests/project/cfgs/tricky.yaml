entry: tricky.main
device: cpu
steps: 100
samples: 140
batch_size: 28
micro_batch_size: 4
branching: 0.2
lr: 1e-2
checkpoint:
  every: 10
