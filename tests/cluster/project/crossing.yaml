entry: crossing.main
steps: 3
layers: 5
width: 256
micro_batches: 8
# How many ranks each simulated machine has, where the ranks are not on machines of their own.
machines: null
