#!/bin/bash
# Starts Ray on the job's nodes and trains on it. Submit it from a folder that all nodes share, with the environment
# that holds Relax activated:
#   sbatch slurm.sh config.yaml run.ranks=16 engine.name=sglang engine.servers=8 engine.gpus_each=2
#SBATCH --job-name=relax
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=12:00:00
# Ten minutes before the limit, Relax alone gets SIGTERM, and saves while Ray is still up.
#SBATCH --signal=B:TERM@600
set -euo pipefail

# The batch script runs on the first node, which is the head. Each job has a token of its own.
head=$SLURMD_NODENAME
head_address=$(getent ahostsv4 "$head" | awk 'NR == 1 { print $1 }')
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

on_nodes() {
    srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=0 --no-kill "$@"
}

on_nodes --nodes=1 --nodelist="$head" \
    ray start --block --head --node-ip-address="$head_address" --port=6379 --include-dashboard=false &
head_step=$!
until (: <"/dev/tcp/$head_address/6379") 2>/dev/null; do
    kill -0 "$head_step" # Ends the job if the head has failed.
    sleep 2
done
export RAY_ADDRESS=$head_address:6379
if ((SLURM_JOB_NUM_NODES > 1)); then
    on_nodes --nodes=$((SLURM_JOB_NUM_NODES - 1)) --exclude="$head" ray start --block --address="$RAY_ADDRESS" &
fi

# Relax waits for the other nodes. Slurm ends Ray when Relax has ended.
exec relax train "$@" launcher.name=ray
