#!/bin/sh
# install-torch.sh cuda|cpu: the one step of the image's build in which the flavours differ.
set -eu
case $1 in
cuda)
  # Triton and DeepSpeed's ops compile against Python's headers when first used.
  # NCCL needs the other two for InfiniBand, and without them falls back to TCP in silence.
  apt-get update
  DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-dev libibverbs1 ibverbs-providers
  rm -rf /var/lib/apt/lists/*
  pip install --no-deps --require-hashes -r requirements/cuda.txt
  ;;
cpu)
  torch=$(grep -o '^torch==[0-9.]*' requirements/cuda.txt)+cpu
  # PyPI has no CPU build for Linux. pip finds one in a mirror or a folder of wheels, if the base image names any.
  if ! pip install --no-deps "$torch"; then
    echo "pip knows no source of $torch, so uv fetches it from PyTorch's own index."
    pip install --target /tmp/uv --no-deps --require-hashes -r requirements/uv.txt
    /tmp/uv/bin/uv pip install --python /opt/venv --no-cache --no-deps --compile-bytecode --torch-backend cpu "$torch"
    rm -rf /tmp/uv
  fi
  ;;
*)
  echo "error: FLAVOR is '$1', but must be cuda or cpu." >&2
  exit 2
  ;;
esac
