#!/usr/bin/env bash
# What tpu.sh runs in the home folder of each host: `install PYTHON`, then `train FLAGS...`.
set -euo pipefail

running() { ! flock --nonblock turing.lock true; }

install() {
  bash turing-source/launch/venv.sh turing-venv "$1"
  turing-venv/bin/python -m pip install --quiet './turing-source[tpu]'
}

train() {
  echo "$*" >turing.flags
  : >turing.log
  rm -f turing.status
  # In a session of its own, so that it outlives the ssh link. It inherits the lock.
  exec 9>turing.lock
  flock 9
  # shellcheck disable=SC2016
  setsid bash -c 'echo $$ >turing.pid; "$@"; echo $? >turing.status' trainer \
    turing-venv/bin/python -m turing_jax.main --distributed "$@" --accelerator \
    </dev/null >>turing.log 2>&1 &
  exec 9>&-
}

follow() {
  flock turing.lock true &
  tail --lines=+1 --follow --pid=$! turing.log
  exit "$(cat turing.status 2>/dev/null || echo 1)"
}

action=$1
shift
if [[ $action == install ]]; then
  running || install "$@"
elif ! running; then
  train "$@"
  follow
elif [[ $(<turing.flags) == "$*" ]]; then
  follow
else
  echo "error: this host is busy with $(<turing.flags); to stop that: kill -- -$(<turing.pid)" >&2
  exit 1
fi
