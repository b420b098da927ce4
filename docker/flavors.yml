# What FLAVOR changes in docker-compose.yml. Compose has no conditions, but it can choose the service to extend.
services:
  cuda:
    build:
      context: ..
      args:
        FLAVOR: cuda
        BASE_IMAGE:
    # For NCCL. Only here, since a rootless or nested engine may not raise them.
    ulimits:
      memlock: ${MEMLOCK:--1}
      stack: 67108864
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  cpu:
    build:
      context: ..
      args:
        FLAVOR: cpu
        BASE_IMAGE: ${BASE_IMAGE:-debian:bookworm-slim}
