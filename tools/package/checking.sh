# shellcheck shell=bash
# What the checks of the archive and of the wheel share.

SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT

fail() {
  echo "package check: $*" >&2
  exit 1
}
pass() { echo "package check: ok: $*" >&2; }

# Runs a command, keeps its output in $SCRATCH/log, and shows that if it fails.
quietly() {
  "$@" >"$SCRATCH/log" 2>&1 || { cat "$SCRATCH/log" >&2 && fail "failed: $*"; }
}
expect_in_log() {
  grep -qE -e "$1" "$SCRATCH/log" || { cat "$SCRATCH/log" >&2 && fail "expected '$1'"; }
}

# Prints the loss of each step of the run in the folder $1.
losses() { sed -n '/"event": *"step"/s/.*"loss": *\([^,}]*\).*/\1/p' "$1/metrics.jsonl"; }

expect_training_on_2_ranks() {
  grep -q '"event": *"membership".*"rank": *1[,}]' "$1/metrics.jsonl" || fail "$1 had no rank 1"
  losses "$1" | awk 'NR == 1 { first = $1 } END { exit !(NR > 1 && $1 < 0.9 * first) }' ||
    fail "the loss did not fall in $1"
  [[ -s $1/model.safetensors ]] || fail "$1 has no weights"
}
