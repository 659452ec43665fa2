#!/usr/bin/env bash
# One run on all the GPUs of this machine, from a checkout. Run it again to continue.
#   launch/gpu.sh [--dry-run] --config=cifar10 --workdir=runs/c10
set -euo pipefail

run() { "$@"; }
if [[ ${1:-} == --dry-run ]]; then
  run() { printf '%q ' "$@" && echo; }
  dry=(run)
  shift
fi
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python

[[ -x $python ]] || run "${PYTHON:-python3}" -m venv "$root/.venv"
run "$python" -m pip install --quiet --editable "${root}[cuda12]"
# Naming the platform turns a missing driver into an error, where JAX would fall back to the CPU.
# exec lets SIGTERM reach the trainer, which saves before it exits.
"${dry[@]:-exec}" env JAX_PLATFORMS=cuda,cpu "$python" -m turing_jax.main "$@"
