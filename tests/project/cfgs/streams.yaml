entry: streams.main
device: cpu
steps: 100
split_by_rank: false
checkpoint:
  every: 70
