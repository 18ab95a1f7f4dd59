#!/bin/bash
# Runs a command with a rank for each GPU of the job: sbatch --nodes 2 deploy/slurm.sbatch train --data FILE ...
# The environment, the model and any output folder have to be at the same paths on every node.
# `scancel --batch --signal=TERM JOB` stops the command first, and Ray after it. So does the time limit.
#SBATCH --job-name=moe-runtime
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=B:TERM@60
# RDMA pins memory, so the ranks need the nodes' own limits, and not those of the shell that submits the job.
#SBATCH --propagate=NONE
set -euo pipefail

# Whoever reaches Ray's ports can run code as this user, so they take a token.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=${nodes[0]} # this script runs there too
port=$((20000 + SLURM_JOB_ID % 10000))
ranks=$((${#nodes[@]} * SLURM_GPUS_ON_NODE))

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT

start_ray() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" --propagate=NONE \
    ray start --block --num-gpus="$SLURM_GPUS_ON_NODE" --object-store-memory=1000000000 "${@:2}" &
  steps+=($!)
}

wait_for_nodes() {
  timeout 300 python - "$head:$port" "$1" <<'PYTHON' || { echo "Ray has not started on $1 nodes" >&2; exit 1; }
import sys, time, ray

ray.init(sys.argv[1], logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON
}

start_ray "$head" --head --port="$port" --include-dashboard=false
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$head:$port"
done
wait_for_nodes "${#nodes[@]}"

moe-runtime "$@" --address "$head:$port" --ranks "$ranks" &
command=$!
trap 'kill "$command"; wait "$command"; exit' TERM
wait "$command"
