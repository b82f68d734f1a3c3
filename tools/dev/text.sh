# shellcheck shell=bash
# Compares the Python package, and the program's use of it, with transformers and pyarrow.
# Arguments are unittest's.

run_text_check() {
  ensure_environment text
  build_program
  build_quietly //tests/text:print_data
  LOCKSTEP_BIN=${PROGRAM%/launcher/*} "$(environment_path text)/bin/python" -B -m unittest \
    discover --verbose --start-directory tests/text --pattern '*_check.py' "$@"
}
