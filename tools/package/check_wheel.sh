#!/usr/bin/env bash
# Uses a wheel as a stranger would, in a new virtual environment that is never activated.
#
#   check_wheel.sh WHEEL FOLDER PYTHON MPIRUN     FOLDER is what the archive holds.
set -euo pipefail

WHEEL=$1 FOLDER=$2 PYTHON=$3 MPIRUN=$4
# shellcheck source=tools/package/checking.sh
source "$(dirname "$0")/checking.sh"
VENV="$SCRATCH/my venv"
LOCKSTEP=$VENV/bin/lockstep
JOB=("$VENV/share/lockstep/configs/formats/text.yaml"
  --set "data.train.path=$VENV/share/lockstep/docs/job-file.md")

pip() { quietly "$PYTHON" -m pip --python "$VENV/bin/python" --isolated "$@"; }

# expect_status STATUS COMMAND...
expect_status() {
  local status=0
  "${@:2}" >"$SCRATCH/log" 2>&1 || status=$?
  ((status == $1)) || { cat "$SCRATCH/log" >&2 && fail "exit status $status, not $1: ${*:2}"; }
}

check_installing() {
  local name
  quietly "$PYTHON" -m venv --without-pip "$VENV"
  pip install --no-index --no-compile "$WHEEL"
  for name in bin/lockstep include/lockstep lib/{lockstep,liblockstep.so} share/lockstep; do
    quietly diff -r "$FOLDER/$name" "$VENV/$name"
  done
  quietly env -i "$VENV/bin/python" -B -c 'import importlib.metadata, lockstep.service
assert "text" in importlib.metadata.metadata("lockstep").get_all("Provides-Extra")'
  pass "the wheel installs what the archive holds, and the Python package"
}

check_training() {
  quietly env -i "$LOCKSTEP" train "${JOB[@]}" -n 2 --output run
  expect_training_on_2_ranks run
  pass "the wheel's program trains on 2 ranks with an empty environment"
}

# The environment has no extras, so the program's complaint tells which Python it has run.
check_choice_of_python() {
  local command=("$LOCKSTEP" check "${JOB[@]}" --set data.tokenizer=tokenizer)
  mkdir tokenizer && echo '{}' >tokenizer/tokenizer.json
  ln -s "$LOCKSTEP" link
  expect_status 2 env -i ./link "${command[@]:1}"
  expect_in_log "my venv/bin/python.* lacks a library.*lockstep\[text\]"
  expect_status 2 env -i HOME="$SCRATCH" "$MPIRUN" --allow-run-as-root --mca plm_ssh_agent "" -n 1 \
    "${command[@]}"
  expect_in_log "my venv/bin/python.* lacks a library"
  expect_status 2 env -i LOCKSTEP_PYTHON="$PYTHON" "${command[@]}"
  expect_in_log "$PYTHON lacks a library"
  pass "it runs LOCKSTEP_PYTHON or else the environment's Python, also by a link and under mpirun"
}

# PyTorch's process may already hold a library of the same name as one of ours.
check_backend_library() {
  local library=$VENV/lib/lockstep/comm/liblockstep_comm.so
  quietly env -i "$VENV/bin/python" -B -c 'import ctypes, importlib.metadata, ssl, sys
[point] = importlib.metadata.entry_points(group="torch.backends")
assert callable(point.load()) and "lockstep" not in sys.modules
assert ctypes.CDLL(sys.argv[1]).lockstep_piece_elements() > 0' "$library"
  ! ldd "$library" | grep -vE '^\s*(lockstep-|linux-vdso|/lib64/ld-|lib(c|m|dl|rt|pthread)\.so)' ||
    fail "the back end's library shares those with PyTorch"
  ! ldd "$library" | grep -E 'grpc|protobuf|dnnl|gomp' || fail "the back end's library needs those"
  ! nm --dynamic --defined-only "$library" | grep -v ' lockstep_' || fail "it shows those symbols"
  pass "PyTorch's entry point is there, and the back end's library keeps to itself"
}

check_uninstalling() {
  pip uninstall --yes lockstep
  ! find "$VENV" -type f -path '*lockstep*' | grep . || fail "pip has left those files behind"
  pass "pip uninstalls all of it"
}

cd "$SCRATCH"
check_installing
check_training
check_choice_of_python
check_backend_library
check_uninstalling
