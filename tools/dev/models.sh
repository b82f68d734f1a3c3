# shellcheck shell=bash
# Compares published models and generation with PyTorch, and the loader with torchvision, in an environment of their own.

# Runs a script that also needs the program in tools/logits.
run_with_logits() {
  local script=$1
  shift
  ensure_environment models
  build_program
  build_quietly //tools/logits
  "$(environment_path models)/bin/python" -B "tools/measure/$script" --lockstep "$PROGRAM" \
    --logits "${PROGRAM%/launcher/*}/tools/logits/logits" "$@"
}

# Runs Python with PyTorch, on the checkout's package and program.
python_with_package() {
  ensure_environment models
  build_program
  LOCKSTEP_PROGRAM=$PROGRAM PYTHONPATH=$ROOT/python:$ROOT/tools/measure \
    "$(environment_path models)/bin/python" -B "$@"
}

run_in_models() {
  local script=$1
  shift
  build_program
  python_with_package "tools/measure/$script" --lockstep "$PROGRAM" "$@"
}

run_torch_check() {
  OMP_NUM_THREADS=1 python_with_package -m unittest discover --verbose \
    --start-directory tests/pytorch --pattern '*_check.py' "$@"
}

# Each release gets a virtual environment with the wheel, which PyTorch must find by itself.
run_backend_check() (
  (($#)) || set -- 'torch==2.9.*' torch
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  write_packages "$scratch"
  for release; do
    "$ENV/bin/python" -m venv --clear "$scratch/venv"
    quietly "$scratch/venv/bin/pip" install "$WHEEL" "$release" accelerate 'transformers>=5.9,<6'
    say "checking $("$scratch/venv/bin/pip" freeze | grep '^torch==')"
    env -u LOCKSTEP_PROGRAM PYTHONPATH=tests/pytorch OMP_NUM_THREADS=1 \
      "$scratch/venv/bin/python" -B -m unittest distributed_check carrier_check
  done
)

run_loader_bench() {
  ensure_environment models
  build_quietly //tools/measure:loader
  "$(environment_path models)/bin/python" -B tools/measure/loader_speed.py \
    --loader "$(bazel info bazel-bin 2>/dev/null)/tools/measure/loader" "$@"
}

run_generation_bench() {
  ensure_environment models
  build_program
  "$(environment_path models)/bin/python" -B tools/measure/generation_speed.py --lockstep "$PROGRAM" \
    --compilers "$ENV/bin" --cache "$CACHE" "$@"
}

run_end_to_end() (
  [[ $# -eq 0 ]] || die "usage: ./dev end-to-end"
  ensure_environment models
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  write_packages "$scratch"
  "$(environment_path models)/bin/python" -B tools/measure/chat_end_to_end.py "$WHEEL"
)
