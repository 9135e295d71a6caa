# From the repository's root:  docker build -f cluster/Dockerfile -t rllib-ugtc:0.1.0 .
# One image serves CPU and GPU nodes: torch's wheel brings its CUDA libraries.

# The newest Python for which PyBullet has a wheel.
FROM python:3.11-slim-bookworm

# The cluster launcher copies files with rsync and ssh, and KubeRay probes with wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/ugtc
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY rllib_ugtc rllib_ugtc
# boto3 is for the autoscaler on AWS.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt ".[cluster,optuna]" "boto3>=1.34"
COPY tune_configs tune_configs

RUN useradd --create-home --uid 1000 ray
USER 1000
ENV RAY_USAGE_STATS_ENABLED=0
CMD ["ugtc", "--help"]
