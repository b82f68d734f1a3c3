# shellcheck shell=bash
# Compares published models with PyTorch, in an environment of its own.

run_model_parity() {
  ensure_environment models
  build_program
  bazel build --ui_event_filters=-info --show_result=0 //tools/logits >&2
  "$(environment_path models)/bin/python" -B tools/measure/model_parity.py --lockstep "$PROGRAM" \
    --logits "${PROGRAM%/launcher/*}/tools/logits/logits" --models "$CACHE/models" "$@"
}
