# From the repository's root: docker build -f deploy/Dockerfile -t moe-runtime .
# torch's wheel brings CUDA, NVRTC and NCCL, so the image needs no toolkit. The host supplies the driver.
FROM python:3.12-slim

# KubeRay's probes call wget, and its jobs need Ray's dashboard.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY kernels /src/kernels
COPY scheduling /src/scheduling
COPY dispatch /src/dispatch
COPY moe_runtime /src/moe_runtime
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src[cli]" "ray[default]" && useradd --create-home --uid 1000 moe

USER 1000
WORKDIR /home/moe
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
CMD ["moe-runtime", "doctor"]
