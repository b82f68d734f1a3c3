# shellcheck shell=bash
# Compares published models with PyTorch, and the loader with torchvision, in an environment of their own.

run_model_parity() {
  ensure_environment models
  build_program
  build_quietly //tools/logits
  "$(environment_path models)/bin/python" -B tools/measure/model_parity.py --lockstep "$PROGRAM" \
    --logits "${PROGRAM%/launcher/*}/tools/logits/logits" --models "$CACHE/models" "$@"
}

run_loader_bench() {
  ensure_environment models
  build_quietly //tools/measure:loader
  "$(environment_path models)/bin/python" -B tools/measure/loader_speed.py \
    --loader "$(bazel info bazel-bin 2>/dev/null)/tools/measure/loader" "$@"
}
