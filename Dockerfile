# make build passes these. docker/flavors.yml names the CPU flavour's base.
ARG BASE_IMAGE=nvidia/cuda:13.0.3-devel-ubuntu24.04

# The classic builder runs every stage, needed or not. So the flavours share all stages, and a script tells them apart.
FROM ${BASE_IMAGE} AS python
USER root
# git: a run records its project's commit.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates git python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH} PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1


# Apart from torch, so that a change to either lock leaves the other's layer in the cache.
FROM python AS libraries
COPY requirements/common.txt /tmp/
# DeepSpeed comes as source. The locked setuptools builds it, where an isolated build would fetch the newest.
RUN sed -n '/^setuptools==/,/[^\\]$/p' /tmp/common.txt > /tmp/setuptools.txt \
    && pip install --no-deps --require-hashes -r /tmp/setuptools.txt \
    && pip install --no-deps --require-hashes --no-build-isolation --use-pep517 -r /tmp/common.txt


FROM python AS toolkit
ARG FLAVOR=cuda
WORKDIR /opt/toolkit
COPY requirements/cuda.txt requirements/uv.txt requirements/
COPY docker/install-torch.sh docker/
RUN sh docker/install-torch.sh "${FLAVOR}"

# The copy would otherwise leave two versions of setuptools mixed.
RUN pip uninstall --quiet --yes setuptools
COPY --from=libraries /opt/venv /opt/venv
# Only the driver's folders: the base's own CUDA libraries must not come before the locked ones.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
COPY requirements/ requirements/
COPY toolkit/commands/doctor_versions.py toolkit/commands/
RUN pip check \
    && python -P toolkit/commands/doctor_versions.py requirements/pins.txt \
    && install -d -m 1777 /cache /project

COPY . .
ARG BASE_IMAGE
ARG BASE_DIGEST
RUN pip install --quiet --no-deps --no-build-isolation --editable . \
    && python -m compileall -q toolkit \
    && python docker/describe_image.py "${FLAVOR}" "${BASE_IMAGE}" "${BASE_DIGEST}" > image.json \
    && chmod -R a+rX .
LABEL toolkit.flavor=${FLAVOR} \
      org.opencontainers.image.base.name=${BASE_IMAGE} \
      org.opencontainers.image.base.digest=${BASE_DIGEST}
WORKDIR /project
ENTRYPOINT ["/opt/venv/bin/python", "/opt/toolkit/docker/entrypoint.py"]
CMD ["toolkit", "doctor"]
