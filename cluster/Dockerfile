# From the repository's root, and after `docker login` for the push:
#
#   docker build --platform linux/amd64 -f cluster/Dockerfile -t REGISTRY/rllib-ugtc:0.1.0 .
#   docker push REGISTRY/rllib-ugtc:0.1.0
#
# One image serves CPU and GPU nodes: torch's wheel brings its CUDA libraries.

# PyBullet has no wheel for this Python, and only the full image has a C++ compiler.
FROM python:3.14-trixie AS pybullet
COPY scripts/build-pybullet /build-pybullet
RUN /build-pybullet python /wheels

FROM python:3.14-slim-trixie

# The cluster launcher copies files with rsync and ssh, and KubeRay probes with wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/ugtc
COPY pyproject.toml README.md LICENSE ./
COPY rllib_ugtc rllib_ugtc
# boto3 is for the autoscaler on AWS.
# hadolint ignore=DL3013
RUN --mount=from=pybullet,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/pybullet-*.whl ".[cluster,optuna]" "boto3>=1.45"
COPY tune_configs tune_configs

RUN useradd --create-home --uid 1000 ray
USER 1000
# Ray's launcher mounts its token under the image's HOME, and asks only for NVIDIA's runtime.
ENV HOME=/home/ray NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0
CMD ["ugtc", "--help"]
