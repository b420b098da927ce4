entry: planted.main
device: cpu
fault: none
steps: 8
