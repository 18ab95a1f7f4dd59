# From the repository's root: docker build -f deploy/Dockerfile -t moe-runtime .
# torch's wheel brings CUDA, NVRTC and NCCL, so the image needs no toolkit. The host supplies the driver.
FROM python:3.12-slim

# Without libibverbs and its drivers, NCCL falls back to TCP between nodes. Older KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers wget \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY kernels /src/kernels
COPY scheduling /src/scheduling
COPY dispatch /src/dispatch
COPY moe_runtime /src/moe_runtime
# KubeRay's jobs need Ray's dashboard. The version is the manifests' rayVersion.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src[cli]" "ray[default]==2.61.0" && useradd --create-home --uid 1000 moe

USER 1000
WORKDIR /home/moe
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
CMD ["moe-runtime", "doctor"]
