entry: cuda_kernels.main
steps: 60
# Twenty-four micro-batches, which 2, 3, 4, 6 or 8 ranks share evenly.
batch_size: 96
micro_batch_size: 4
