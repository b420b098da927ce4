entry: cut.main
device: cpu
nproc: 1
steps: 6
width: 5
head: false
edit_at: 0
unfreeze_at: 0
checkpoint: {every: 2, keep: all}
