#!/usr/bin/env bash
# Make sure of a whole virtual environment: launch/venv.sh FOLDER [PYTHON]
# Without PYTHON, one that is there stays, and a new one is made by python3.
set -euo pipefail

folder=$1 python=${2:-python3}
version='import sys; print(sys.version); sys.exit(sys.version_info < (3, 11, 4))'

# Its last step is to install pip, so one without pip was cut short.
if present=$("$folder/bin/python" -c "$version" 2>/dev/null) &&
  "$folder/bin/python" -m pip --version >/dev/null 2>&1; then
  [[ -n ${2:-} ]] || exit 0
else
  present=
fi
if ! wanted=$("$python" -c "$version"); then
  echo "error: $python is not Python 3.11.4 or later; install one, and name it in PYTHON" >&2
  exit 1
fi
[[ $present == "$wanted" ]] || "$python" -m venv --clear "$folder"
