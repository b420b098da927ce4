# Every experiment starts from these keys. docs/reference/config.md explains each.
entry: ???
seed: 0
device: auto
backend: exact
precision: fp32
arithmetic: native
threads: 1
per_rank: []

determinism:
  kernels: true
  tf32: false
  cudnn_benchmark: false

deepspeed:
  stage: null
  config: null

# Nothing below is part of an experiment's identity.
nproc: auto
share_gpus: false
workers: 0
prefetch: 2
fsdp_blocks: null
timeout: 1800
max_minutes: null
max_restarts: 0
run_dir: null
console: auto
source_limit_mb: 50

checkpoint:
  every: 1000
  minutes: auto
  keep: 3
  keep_every: null
  best_metric: val/loss
  best_mode: auto

tags: []
tensorboard: true

wandb:
  mode: disabled
  project: null
  entity: null
  tags: []
  wait: 60
