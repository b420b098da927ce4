#!/bin/sh
# require-engine.sh [cuda|cpu]: succeed if a Docker engine answers that can run this flavour; otherwise say why not.
refuse() {
  echo "error: $1" >&2
  exit 2
}

command -v docker >/dev/null || refuse "Docker is not installed. Install it, or train in .venv with RUNTIME=local."
if ! answer=$(docker version 2>&1); then
  case $answer in
  *"ermission denied"*) refuse "This user may not use the Docker engine's socket. Join the docker group and log in again." ;;
  *) refuse "No Docker engine answers. Start one, or set DOCKER_HOST." ;;
  esac
fi
# The toolkit registers a runtime or CDI devices; with neither, the engine still finds its hook on the PATH.
if [ "${1-}" = cuda ] && ! command -v nvidia-container-runtime-hook >/dev/null; then
  docker info 2>/dev/null | grep -qE 'Runtimes:.*nvidia|nvidia\.com/gpu' ||
    refuse "The Docker engine has no NVIDIA runtime. Install the NVIDIA Container Toolkit, or pass FLAVOR=cpu."
fi
