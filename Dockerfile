# A Debian or Ubuntu image whose python3, installed here if need be, is 3.11 or later.
ARG BASE=debian:bookworm-slim
# NVIDIA's container-toolkit image, to take nvidia-cdi-hook from; or no-toolkit, to do without.
ARG TOOLKIT_IMAGE=nvcr.io/nvidia/k8s/container-toolkit:v1.20.0

FROM ${BASE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        kmod libudev1 mount pci.ids python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin /var/cache/apt/archives/*.deb

FROM runtime AS no-toolkit
RUN mkdir -p /artifacts/rpm/usr/bin

FROM ${TOOLKIT_IMAGE} AS toolkit

# pip has an environment of its own, which stays behind. Starting from no-toolkit keeps buildah,
# which does not see that a build argument names it, from skipping that stage.
FROM no-toolkit AS dependencies
RUN /usr/bin/python3 -c 'import ensurepip' 2>/dev/null || { apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv; }
RUN /usr/bin/python3 -m venv /opt/pip && /usr/bin/python3 -m venv --without-pip /opt/gpu-dra
ENV PIP_PYTHON=/opt/gpu-dra/bin/python3 PIP_NO_CACHE_DIR=1
COPY requirements.txt /src/
# Bytecode that ignores timestamps stays valid whatever a builder or a runtime does to them.
RUN /opt/pip/bin/pip install --no-compile --only-binary=:all: --require-hashes -r /src/requirements.txt \
    && /usr/bin/python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/gpu-dra/lib

FROM dependencies AS build
ARG TOOLKIT_IMAGE
COPY --from=toolkit /artifacts/rpm/usr/bin/ /toolkit/
COPY . /src/
RUN /opt/pip/bin/pip install --no-compile --no-deps --no-warn-script-location --root /out /src \
    && /usr/bin/python3 -m compileall -q -s /out -p / --invalidation-mode unchecked-hash /out \
    && if [ "$TOOLKIT_IMAGE" != no-toolkit ]; then install -D -t /out/usr/bin /toolkit/nvidia-cdi-hook; fi

FROM runtime
COPY --from=dependencies /opt/gpu-dra/ /opt/gpu-dra/
COPY --from=build /out/ /
# Where NVML workers mount that daemon's socket, also if the root file system is read-only.
RUN mkdir /run/nvidia-persistenced
# With `void`, an NVIDIA runtime mounts nothing of the driver here, which would pin its version.
ENV PATH=/opt/gpu-dra/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    NVIDIA_VISIBLE_DEVICES=void
CMD ["gpu-dra", "serve"]
