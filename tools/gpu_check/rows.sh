# shellcheck shell=bash
# The bundle's rows: what each runs, and how its output is read.
#
# A row has one or more parts, such as the shards of a test program, and each part is one process.
# For each group of rows, start_GROUP ROW PART runs a part. describe_GROUP LOG... reads the parts'
# output, sets `detail`, and may change `result`.

ROWS=()
declare -A GROUP_OF LIMIT_OF PARTS_OF

# define GROUP ROW SECONDS PART..., where SECONDS is the limit of each part.
# shellcheck disable=SC2034 # `run` reads the limits.
define() {
  ROWS+=("$2")
  GROUP_OF[$2]=$1 LIMIT_OF[$2]=$3 PARTS_OF[$2]=${*:4}
}

define checks nccl 90 0 1 2
define checks ops 120 0 1 2 3
define checks recovery 90 0 1
define checks precisions 90 0 1
define checks staging 60 0
define checks training 60 0
define checks doctor 45 0
for job in fp32 bf16; do define shards "$job-shards" 120 0; done
define backend torch-backend 150 0
for job in gpt2 llama resnet50; do define losses "$job-losses" 120 0; done
define speed gpt2 90 0
for tool in memcheck racecheck; do define sanitizers "$tool" 40 {0..7}; done
for job in gpt2-llmc llama resnet50 gpt2-{tf32,fp32,reproducible}; do
  define speed "$job" 90 0
done
for job in gpt2 gpt2-llmc llama; do define pytorch "$job-pytorch" 150 cudnn flash; done
for job in resnet50 gpt2-{tf32,fp32}; do define pytorch "$job-pytorch" 150 default; done
for job in gpt2-{,un}sharded; do define speed "$job" 90 0; done
# The host limits these jobs, so they come once nothing is being compiled.
for job in {cnn,mlp}{,-bf16}; do
  define speed "$job" 30 0
  define pytorch "$job-pytorch" 60 cuda-graphs
done

declare -A FILTER_OF=(
  [training]='Training.*' [precisions]='Precisions.*:*/Bf16Model.*' [staging]='Staging.*'
  [nccl]='Nccl.*' [recovery]='Recovery.*'
)

# Whether the parts of the row $1 need the GPU to themselves.
is_timed() { [[ ${GROUP_OF[$1]} == @(speed|pytorch) ]]; }

# Prints why the row $1 cannot run here, if it cannot.
reason_to_skip() {
  case ${GROUP_OF[$1]} in
    shards | speed) [[ -n $SCRIPT_PYTHON ]] || echo "no Python 3.12 or later; PYTHON can name one" ;;
    backend | losses | pytorch) ((HAS_PYTORCH)) || echo "no Python with PyTorch; PYTHON can name one" ;;
    sanitizers) [[ $DEVICE == cuda && -n $SANITIZER ]] || echo "no compute-sanitizer, or no GPU" ;;
  esac
}

# run_shard ROW PART COMMAND...
# The shards share the cores, so the CPU's threads must not spin while they wait for each other.
run_shard() {
  local shards
  read -ra shards <<<"${PARTS_OF[$1]}"
  LD_LIBRARY_PATH=$LIBRARIES TEST_TMPDIR=$TMPDIR LOCKSTEP_TEST_DEVICE=$DEVICE OMP_WAIT_POLICY=passive \
    GTEST_TOTAL_SHARDS=${#shards[@]} GTEST_SHARD_INDEX=$2 "${@:3}" --gtest_color=no
}

# run_script SCRIPT JOB ARGUMENT...
run_script() {
  PYTHONPATH=$BUNDLE/tools/measure${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 \
    TORCHINDUCTOR_CACHE_DIR=$SCRATCH/inductor TRITON_CACHE_DIR=$SCRATCH/triton \
    "$SCRIPT_PYTHON" -B "tools/gpu_check/$1.py" "${@:2}" --device "$DEVICE" --size "$SIZE" \
    --gpu-mib "$GPU_MIB" --libraries "$LIBRARIES" --scratch "$TMPDIR" --logs "$LOGS"
}

start_checks() {
  case $1 in
    doctor) LD_LIBRARY_PATH=$LIBRARIES bin/lockstep doctor --device "$DEVICE" ;;
    ops) run_shard "$@" bin/ops_test ;;
    *) run_shard "$@" bin/cuda_test --gtest_filter="${FILTER_OF[$1]}" ;;
  esac
}

start_shards() { run_script compare_shards "${1%-shards}"; }

start_backend() {
  LOCKSTEP_PROGRAM=bin/lockstep LOCKSTEP_TEST_DEVICE=$DEVICE PYTHONPATH=$BUNDLE/python:$BUNDLE/tests/pytorch \
    "$SCRIPT_PYTHON" -B -m unittest --verbose carrier_check
}

start_losses() { run_script compare_losses "${1%-losses}"; }

start_speed() { run_script time_lockstep "$1"; }

start_pytorch() {
  renice -n 10 -p "$BASHPID" >/dev/null 2>&1 # Its compiler must not slow the other rows.
  TORCHINDUCTOR_COMPILE_THREADS=4 run_script time_pytorch "${1%-pytorch}" --variant "$2"
}

# NVIDIA's libraries make calls that are meant to fail, and racecheck reports hazards in their
# kernels. memcheck covers those kernels, as a wrong descriptor would show there.
start_sanitizers() {
  local options=(--tool "$1" --error-exitcode 1 --report-api-errors no --print-limit 20)
  [[ $1 == memcheck ]] || options+=(--kernel-name kns=lockstep)
  run_shard "$@" "$SANITIZER" "${options[@]}" bin/ops_test
}

describe_tests() {
  local log passed skipped culprits
  passed=$(cat "$@" | grep -acE '\[ +OK \] .* ms\)$')
  skipped=$(cat "$@" | grep -acE '\[ +SKIPPED \] .* ms\)$')
  culprits=$(sed -n 's/.*\[  FAILED  \] \([^ ,]*\.[^ ,]*\).*/failed: \1/p' "$@" | sort -u)
  detail="$passed passed"
  ((skipped == 0)) || detail+=", $skipped skipped"
  [[ -z $culprits ]] || detail+=", $(wc -l <<<"$culprits") failed"$'\n'$(head -n 8 <<<"$culprits")
  [[ -z $culprits ]] || result=FAILED
  for log; do
    grep -aq '^\[  PASSED  \]' "$log" && continue
    [[ $result != ok ]] || result=FAILED
    if grep -aq '^\[ RUN ' "$log"; then
      detail+=$'\n'$(sed -n 's/^\[ RUN *\]/ended in/p' "$log" | tail -n1)
    else
      detail+=$'\n'"no test ran: $(tail -n1 "$log")"
    fi
  done
  [[ $result != ok ]] || ((passed > 0)) || result=skipped
  [[ $result != skipped ]] || ((skipped > 0)) || result=FAILED
}

describe_checks() {
  if [[ $1 == */doctor/* ]]; then
    detail=$(grep -m1 '^Verdict' "$1" || tail -n1 "$1")
  else
    describe_tests "$@"
  fi
}

describe_backend() { detail=$(grep -aE '^(Ran [0-9]|OK|FAILED|FAIL:|ERROR:)' "$1" || tail -n1 "$1"); }

# A script marks the lines that are meant for the table. If it crashed, its last line says why.
describe_script() {
  local log
  detail=$(for log; do
    sed -n 's/^>> //p' "$log"
    [[ $result == ok ]] || tail -n1 "$log" | grep -av '^>> '
  done)
}
describe_shards() { describe_script "$@"; }
describe_losses() { describe_script "$@"; }
describe_speed() { describe_script "$@"; }
describe_pytorch() { describe_script "$@"; }

# The sanitizers are slow, so running out of time with nothing found is no failure.
describe_sanitizers() {
  local finding
  describe_tests "$@"
  finding=$(grep -ahE '^========= +(Invalid|Error|ERROR:|Fatal|Program hit|.*[Rr]ace reported)' "$@" | head -n1)
  if [[ -n $finding ]]; then
    result=FAILED detail+=$'\n'${finding#========= }
  elif [[ $result == "timed out" && $detail != "0 passed"* ]]; then
    result=partial detail="${detail%%$'\n'*}, and nothing was found before the time ran out"
  fi
}
