device: cpu
steps: 26
