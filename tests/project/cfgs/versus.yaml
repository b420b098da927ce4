entry: versus.main
device: cpu
steps: 20
