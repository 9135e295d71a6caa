#!/usr/bin/env bash
# Runs a command on a Ray cluster made of a Slurm allocation. With the package's environment
# (Python 3.14) active:
#
#   sbatch --nodes=4 cluster/slurm.sh ugtc sweep tune_configs/pybullet.yaml --out "$PWD/sweeps/pybullet"
#
# Add --gpus-per-node for GPU learners. Submitting the same sweep again resumes it. Nodes have
# UGTC_WAIT_SECONDS (300) to come up.
#
#SBATCH --job-name=ugtc
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=12:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch cluster/slurm.sh COMMAND [ARG...]" >&2
    exit 2
fi

# This script runs on the first node, which becomes the head.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head_ip=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')
port=$((20000 + SLURM_JOB_ID % 10000)) # above the ports of Ray's workers

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off: OMP_NUM_THREADS=1

# Slurm ends these steps with the script.
start_node() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
}

# Where no head answers, one ray.init would retry for about 13 minutes.
await_nodes() {
    local deadline=$((SECONDS + ${UGTC_WAIT_SECONDS:-300}))
    while ((SECONDS < deadline)); do
        timeout --signal=KILL $((deadline - SECONDS < 60 ? deadline - SECONDS + 1 : 60)) python -c 'import ray, sys; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))' \
            "$head_ip:$port" "$1" 2>/dev/null && return
        sleep 2
    done
    echo "fewer than $1 Ray nodes came up; see the output of ray start above" >&2
    exit 1
}

start_node "${nodes[0]}" --head --node-ip-address="$head_ip" --port="$port" --include-dashboard=false
await_nodes 1
for node in "${nodes[@]:1}"; do
    start_node "$node" --address="$head_ip:$port"
done
await_nodes "${#nodes[@]}"

# Two minutes before the time limit the command gets SIGTERM, and saves while Ray is still up.
RAY_ADDRESS="$head_ip:$port" exec "$@"
