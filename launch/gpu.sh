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

run "$root/launch/venv.sh" "$root/.venv" "${PYTHON:-}"
# JAX's plugin for CUDA 13 stays if it is there, and CUDA=13 asks for it.
if compgen -G "$root/.venv/lib/*/site-packages/jax_cuda13_plugin" >/dev/null; then
  CUDA=${CUDA:-13}
fi
run "$python" -m pip install --quiet --editable "${root}[cuda${CUDA:-12}]"
# Without --accelerator, JAX would take the CPU if the driver or the plugin were missing.
# exec lets SIGTERM reach the trainer, which saves before it exits.
"${dry[@]:-exec}" "$python" -m turing_jax.main "$@" --accelerator
