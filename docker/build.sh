#!/bin/sh
# build.sh FLAVOR IMAGE BASE_IMAGE [OPTION ...]: build the image, and record in it the digest of its base.
set -eu
flavor=$1 image=$2 base=$3
shift 3
if [ -z "$base" ]; then
  case $flavor in
  cuda) base=$(sed -n 's/^ARG BASE_IMAGE=//p' Dockerfile) ;;
  cpu) base=$(sed -n 's/.*{BASE_IMAGE:-\(.*\)}$/\1/p' docker/flavors.yml) ;;
  esac
fi
if ! docker image inspect "$base" >/dev/null 2>&1 && ! docker pull "$base"; then
  echo "error: The base image '$base' is not here and cannot be pulled. Check BASE_IMAGE and the network." >&2
  exit 2
fi
# An image that never came from a registry has only its id.
digest=$(docker image inspect --format '{{if .RepoDigests}}{{index .RepoDigests 0}}{{else}}{{.Id}}{{end}}' "$base")
exec docker build --tag "$image" \
  --build-arg FLAVOR="$flavor" --build-arg BASE_IMAGE="$base" --build-arg BASE_DIGEST="${digest#*@}" "$@" .
