# A node of a cluster: orch, with Horovod built. ./dist must hold orch's wheel, which `orch init` or
# `uv build --wheel` puts there. `orch init` adds constraints.txt, with your versions of its packages.
#
#   docker build -t orch .                          # from that folder; in a clone, add -f cluster/Dockerfile
#   docker build -t orch --build-arg EXTRAS=[gpu] .
ARG EXTRAS=

# Horovod's build for NCCL needs nvcc, which TensorFlow's wheels lack. They do bring CUDA's large
# libraries, so those are left out.
FROM nvidia/cuda:12.9.1-devel-ubuntu24.04 AS toolkit
RUN cd /usr/local/cuda-12.9 && rm -rf compat \
    && find targets/*/lib -maxdepth 1 -name 'lib*' \
        ! -name 'libcudart*' ! -name 'libcudadevrt*' ! -name 'libculibos*' -delete

FROM python:3.11-slim-bookworm AS base

FROM base AS base-with-nvcc
COPY --from=toolkit /usr/local/cuda-12.9 /usr/local/cuda-12.9

# With no EXTRAS, BuildKit skips the two stages that have CUDA.
FROM base${EXTRAS:+-with-nvcc}

# GKE mounts the node's GPU driver here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PATH=$PATH:/usr/local/nvidia/bin

# The compiler stays, for a job whose `environment.pip` has packages to compile.
# KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS
COPY dist/ /tmp/dist/
RUN touch /tmp/dist/constraints.txt \
    && pip install --no-cache-dir --constraint /tmp/dist/constraints.txt \
        "$(ls /tmp/dist/orch-*.whl)$EXTRAS" \
    && rm -r /tmp/dist

RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0
RUN orch doctor
