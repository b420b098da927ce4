# docker compose up trainer. docs/guides/container.md explains the variables.

x-environment: &environment
  FLAVOR: ${FLAVOR:-cuda}
  TOOLKIT_IMAGE: ${IMAGE:-toolkit:${FLAVOR:-cuda}}
  HOME: ${HOME:-/home/user}
  # Each is passed on if the host has it.
  TOOLKIT_IMAGE_ID:
  USER:
  CUDA_VISIBLE_DEVICES:
  NCCL_DEBUG:
  HF_TOKEN:
  WANDB_API_KEY:
  WANDB_BASE_URL:
  WANDB_ENTITY:
  WANDB_PROJECT:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_REGION:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:
  AWS_PROFILE:
  AWS_EC2_METADATA_DISABLED:
  GOOGLE_APPLICATION_CREDENTIALS:
  AZURE_STORAGE_ACCOUNT_NAME:
  AZURE_STORAGE_ACCOUNT_KEY:
  AZURE_STORAGE_SAS_KEY:

x-container: &container
  extends:
    file: docker/flavors.yml
    service: ${FLAVOR:-cuda}
  image: ${IMAGE:-toolkit:${FLAVOR:-cuda}}
  # A registry's image of that name would be a stranger's.
  pull_policy: never
  init: true
  # Time to end the step and save.
  stop_grace_period: ${STOP_GRACE:-2m}
  # A limit, not a reservation. NCCL and loader workers pass their tensors through it.
  shm_size: ${SHM_SIZE:-16gb}
  environment: *environment
  # Folders keep their host paths, so that arguments and records mean the same inside and outside.
  working_dir: ${PWD:-/project}
  tmpfs:
    - ${HOME:-/home/user}:exec,mode=1777
  volumes:
    - type: bind
      source: ${PWD:-.}
      target: ${PWD:-/project}
    - type: bind
      source: ${DATA:-/dev/null}
      target: ${DATA:-/run/no-data}
      read_only: true
      bind: {create_host_path: false}
    - type: bind
      source: ${OUTPUTS:-/dev/null}
      target: ${OUTPUTS:-/run/no-outputs}
      bind: {create_host_path: false}
    - type: bind
      source: ${CREDENTIALS:-/dev/null}
      target: ${CREDENTIALS:-/run/no-credentials}
      read_only: true
      bind: {create_host_path: false}
    - cache:/cache

services:
  trainer:
    <<: *container
    command: [python, /opt/toolkit/docker/trainer.py]
    environment:
      <<: *environment
      EXP: ${EXP:-mipnerf_dyn}
      ARGS: ${ARGS:-}
      OUTPUTS:

  tests:
    <<: *container
    profiles: [tools]
    command: [pytest, -n, auto, --maxprocesses, "8"]

  shell:
    <<: *container
    profiles: [tools]
    command: [bash]
    stdin_open: true
    tty: true

volumes:
  cache:
