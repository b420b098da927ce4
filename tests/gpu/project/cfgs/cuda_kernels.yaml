entry: cuda_kernels.main
steps: 16
# Nine micro-batches, so that each of eight ranks has one and the shares are uneven.
batch_size: 36
micro_batch_size: 4
