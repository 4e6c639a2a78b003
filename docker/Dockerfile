# One image for every role. From the repository's root:
#   docker build -f docker/Dockerfile -t epd:cpu .
#   docker build -f docker/Dockerfile -t epd:cuda --build-arg VARIANT=cuda .
ARG VARIANT=cpu

FROM python:3.11-slim-bookworm AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*

# The Python image already has Python's headers.
FROM base AS toolchain
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

FROM toolchain AS installer
RUN pip install --no-cache-dir "uv>=0.10,<1" && uv venv /opt/epd
ENV VIRTUAL_ENV=/opt/epd UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /src
COPY pyproject.toml constraints.txt ./

FROM installer AS dependencies-cpu
RUN --mount=type=cache,target=/root/.cache/uv \
    echo triton > /tmp/unused.txt \
    && uv pip install --requirements pyproject.toml --constraints constraints.txt \
        --torch-backend cpu --excludes /tmp/unused.txt

# PyTorch's default build brings CUDA's libraries. TORCH_BACKEND picks another, such as cu126.
# NIXL's wheels bring UCX, for both CUDA 12 and 13.
FROM installer AS dependencies-cuda
ARG TORCH_BACKEND=
RUN --mount=type=cache,target=/root/.cache/uv \
    uv pip install --requirements pyproject.toml --constraints constraints.txt --extra nixl \
        ${TORCH_BACKEND:+--torch-backend "$TORCH_BACKEND"}

FROM dependencies-${VARIANT} AS dependencies

# Installed apart from the dependencies, so that new code is a small new layer. The build only
# warns if the CPU kernels do not compile; an image must not do without them.
FROM installer AS package
COPY . .
RUN uv pip install --no-deps . \
    && test -f /opt/epd/lib/python3.11/site-packages/epd_kernels/cpu/_native.abi3.so

FROM base AS runtime-cpu

# Triton compiles its launchers with gcc at run time. Some clusters mount the driver in
# /usr/local/nvidia without telling the linker.
FROM toolchain AS runtime-cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64

FROM runtime-${VARIANT}
# A new named volume takes its owner from the folder that it covers.
RUN groupadd --gid 10001 epd \
    && useradd --uid 10001 --gid epd --no-create-home --home-dir /var/cache/epd epd \
    && install --directory --owner epd --group epd /var/cache/epd /run/epd
COPY --from=dependencies /opt/epd /opt/epd
COPY --from=package /opt/epd /opt/epd
ENV PATH=/opt/epd/bin:$PATH \
    HOME=/var/cache/epd \
    XDG_CACHE_HOME=/var/cache/epd \
    HF_HOME=/var/cache/epd/huggingface \
    TRITON_CACHE_DIR=/var/cache/epd/triton \
    EPD_CLUSTER_TOKEN_FILE=/run/epd/cluster-token \
    EPD_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8000 50051
# As process 1, a service that is still loading would ignore SIGTERM.
ENTRYPOINT ["tini", "--", "epd"]
CMD ["serve"]
