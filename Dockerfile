ARG HUGECTR_BASE=nvcr.io/nvidia/merlin/merlin-hugectr:23.08
ARG PORTABLE_BASE=python:3.11-slim-bookworm

FROM ${PORTABLE_BASE} AS portable
# Vertex AI mounts the GPU driver under /usr/local/nvidia.
ENV PATH=/opt/ctrforge/bin:/usr/local/nvidia/bin:${PATH} \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Triton compiles a C extension at its first launch, and numba needs libgomp to use OpenMP threads.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -r /var/lib/apt/lists/*
COPY constraints.txt /tmp/source/
# Empty for PyPI's build of PyTorch, with CUDA 13. docs/setup.md lists the indexes of other builds.
ARG TORCH_INDEX=
RUN python3 -m venv /opt/ctrforge \
    && pip install --no-cache-dir --constraint /tmp/source/constraints.txt \
        ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch
COPY . /tmp/source
# Every image ships numba's kernels compiled. Otherwise each new container would compile them again.
ENV CTRFORGE_KERNEL_DIR=/opt/ctrforge/kernels
RUN pip install --no-cache-dir --constraint /tmp/source/constraints.txt '/tmp/source[bigquery,pipeline,tensorboard,tune]' \
    && python /tmp/source/docker/precompile.py \
    && install /tmp/source/docker/portable-entrypoint /usr/local/bin/ \
    && rm -r /tmp/source
# The name in the `docker run` lines that the entrypoint suggests.
ARG IMAGE=trainer
ENV CTRFORGE_IMAGE=${IMAGE}
WORKDIR /workspace
ENTRYPOINT ["portable-entrypoint"]

FROM ${PORTABLE_BASE} AS serving
ENV PATH=/opt/ctrforge/bin:${PATH} \
    CTRFORGE_KERNEL_DIR=/opt/ctrforge/kernels \
    NUMBA_CACHE_DIR=/var/cache/ctrforge
COPY constraints.txt requirements-serving.txt /tmp/source/
RUN python3 -m venv /opt/ctrforge \
    && pip install --no-cache-dir --constraint /tmp/source/constraints.txt \
        --requirement /tmp/source/requirements-serving.txt
COPY . /tmp/source
RUN pip install --no-cache-dir --no-deps /tmp/source \
    && python /tmp/source/docker/precompile.py \
    && rm -r /tmp/source \
    && useradd --uid 10001 ctrforge \
    && install --directory --mode 1777 "$NUMBA_CACHE_DIR"
USER 10001
EXPOSE 8080
# In a container, only a published port can be reached, and only if the server listens on every address.
ENTRYPOINT ["ctrforge", "serve", "--host", "0.0.0.0"]

# Last, and so the default.
FROM ${HUGECTR_BASE} AS hugectr
COPY requirements-hugectr.txt /tmp/source/
# The image's packages stay as they are. Ours go into an environment that sees them, and whose own folder comes
# first, because the image's PYTHONPATH leads to older versions as well as to hugectr.
RUN python3 -m venv --without-pip --system-site-packages /opt/ctrforge \
    && site=$(echo /opt/ctrforge/lib/python3*/site-packages) \
    && echo "import sys; sys.path.insert(0, '$site')" > "$site/first.pth" \
    && /opt/ctrforge/bin/python -m pip install --no-cache-dir --requirement /tmp/source/requirements-hugectr.txt \
        "numpy==$(python3 -c 'import numpy; print(numpy.__version__)')"
COPY . /tmp/source
ENV CTRFORGE_KERNEL_DIR=/opt/ctrforge/kernels
RUN /opt/ctrforge/bin/python -m pip install --no-cache-dir --no-deps /tmp/source \
    && /opt/ctrforge/bin/python /tmp/source/docker/precompile.py \
    && ln -s /opt/ctrforge/bin/ctrforge /opt/ctrforge/bin/ctrforge-entrypoint /usr/local/bin/ \
    && install /tmp/source/docker/hugectr-entrypoint /usr/local/bin/ \
    && rm -r /tmp/source
# The driver's folder must stay behind /usr/local/cuda/compat/lib, which NVIDIA's entrypoint makes only when
# the driver is too old to use.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64
ARG IMAGE=trainer
ENV CTRFORGE_IMAGE=${IMAGE}
WORKDIR /workspace
ENTRYPOINT ["hugectr-entrypoint"]
