entry: checks.linear
device: cpu
case: plain
steps: 6
checkpoint:
  every: 2
