#!/bin/bash
# Runs a command with a rank for each GPU of the job: sbatch --nodes 2 deploy/slurm.sbatch train --data FILE ...
# The environment, the model and any output folder have to be at the same paths on every node.
#SBATCH --job-name=moe-runtime
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

# Whoever reaches Ray's ports can run code as this user, so they take a token.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=${nodes[0]} # this script runs there too
port=$((20000 + SLURM_JOB_ID % 10000))
ranks=$((${#nodes[@]} * SLURM_GPUS_ON_NODE))

start_ray() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" ray start --block --num-gpus="$SLURM_GPUS_ON_NODE" "${@:2}" &
}

wait_for_gpus() {
  python - "$head:$port" "$1" <<'PYTHON'
import sys, time, ray

ray.init(sys.argv[1], logging_level="ERROR")
deadline = time.monotonic() + 300
while ray.cluster_resources().get("GPU", 0) < int(sys.argv[2]):
    if time.monotonic() > deadline:
        sys.exit(f"Ray has fewer than {sys.argv[2]} GPUs after five minutes")
    time.sleep(1)
PYTHON
}

start_ray "$head" --head --port="$port" --include-dashboard=false
wait_for_gpus "$SLURM_GPUS_ON_NODE"
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$head:$port"
done
wait_for_gpus "$ranks"

moe-runtime "$@" --address "$head:$port" --ranks "$ranks"
