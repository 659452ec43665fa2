#!/usr/bin/env bash
# One run on every host of an existing Cloud TPU VM or slice. Run it again to continue.
#   launch/tpu.sh [--dry-run] NAME ZONE --config=cifar10 --workdir=/mnt/runs/c10
# On a slice, the workdir must be on a file system that all hosts mount, such as Filestore.
# The last commit is what runs. PYTHON names the hosts' Python, which must be 3.11 or later.
set -euo pipefail

run() { "$@"; }
if [[ ${1:-} == --dry-run ]]; then
  run() { printf '%q ' "$@" && echo; }
  shift
fi
usage="usage: launch/tpu.sh [--dry-run] NAME ZONE --config=... --workdir=..."
name=${1:?$usage}
zone=${2:?$usage}
shift 2
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
everywhere=("--zone=$zone" --worker=all)

run git -C "$(dirname "$0")/.." archive --prefix=turing_jax/ "--output=$scratch/turing_jax.tar.gz" HEAD
run gcloud compute tpus tpu-vm scp "$scratch/turing_jax.tar.gz" "$name:" "${everywhere[@]}"
run gcloud compute tpus tpu-vm ssh "$name" "${everywhere[@]}" \
  "--command=${PYTHON:-python3} -m venv turing-venv && turing-venv/bin/pip install --quiet './turing_jax.tar.gz[tpu]'"
run gcloud compute tpus tpu-vm ssh "$name" "${everywhere[@]}" \
  "--command=turing-venv/bin/python -m turing_jax.main --distributed $(printf '%q ' "$@")"
