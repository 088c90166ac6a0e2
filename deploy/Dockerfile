# From the repository's root:
#   docker build -f deploy/Dockerfile -t kvrelay:cuda .
#   docker build -f deploy/Dockerfile -t kvrelay:cpu --build-arg DEVICE=cpu .
ARG DEVICE=cuda
ARG BASE=python:3.12-slim

FROM ${BASE} AS base-cpu
# torch's default build for Linux brings gigabytes of CUDA libraries.
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir --no-deps --index-url "${TORCH_CPU_INDEX}" -c /tmp/constraints.txt torch

# torch's wheels hold CUDA and NCCL, and NVIDIA's container runtime adds the driver.
FROM ${BASE} AS base-cuda
# Triton compiles its launchers at run time, against the base image's Python.h. NCCL loads libibverbs for RDMA.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
# Some clouds mount the driver here, and leave it to the image to look.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir -c /tmp/constraints.txt torch

FROM base-${DEVICE}
# Numba's threads use OpenMP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
# Add nixl only for a network that admits nothing but the cluster: see docs/security.md.
ARG EXTRAS=otel
RUN --mount=target=/source pip install --no-cache-dir -c /source/constraints.txt "/source[${EXTRAS}]"
RUN groupadd --gid 10001 kvrelay \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home kvrelay \
    && install -d -o kvrelay -g kvrelay /models
# Nothing else is written to, so the root can be read-only. Kernel caches go under the home folder.
ENV HOME=/tmp \
    HF_HOME=/models/huggingface
# A number, since Kubernetes cannot tell that a name is not root's.
USER 10001:10001
EXPOSE 8000 50051
ENTRYPOINT ["kvrelay"]
CMD ["--help"]
