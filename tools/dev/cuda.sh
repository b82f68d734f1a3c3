# shellcheck shell=bash
# Chooses the CUDA toolkit by LOCKSTEP_CUDA, which docs/gpu.md describes.

# Older ones do not take the environment's compiler.
OLDEST_CUDA=12.8

# Whether any of the folders in $1, which are joined by colons, has the file $2.
any_holds() {
  local folder folders
  IFS=: read -ra folders <<<"$1"
  for folder in "${folders[@]}"; do
    [[ -e $folder/$2 ]] && return
  done
  return 1
}

# Takes the toolkit in $1, or sets NO_CUDA to what it lacks. A system's packages put cuDNN and NCCL
# beside its other libraries.
take_toolkit() {
  local file version includes=$1/targets/x86_64-linux/include:$1/include
  local libraries=$1/targets/x86_64-linux/lib:$1/lib64:$1/lib
  if [[ $1 != "$CACHE"/* ]]; then
    includes+=:/usr/include/x86_64-linux-gnu:/usr/include
    libraries+=:/usr/lib/x86_64-linux-gnu:/usr/lib64
  fi
  NO_CUDA="no CUDA toolkit is in $1"
  version=$("$1/bin/nvcc" --version 2>/dev/null | sed -n 's/.*release \([0-9.]*\).*/\1/p') || return
  NO_CUDA="CUDA $version in $1 is older than $OLDEST_CUDA"
  printf '%s\n' "$OLDEST_CUDA" "$version" | sort --check=quiet --version-sort || return
  for file in cuda_runtime_api.h cublasLt.h cudnn_graph.h nccl.h nvrtc.h lib{cudart,cublasLt,cudnn,nccl,nvrtc}.so; do
    NO_CUDA="the CUDA toolkit in $1 lacks $file"
    any_holds "$includes:$libraries" "$file" || return
  done
  NO_CUDA=
  export CUDA_HOME=$1 LOCKSTEP_NVCC=$1/bin/nvcc
  export LOCKSTEP_CUDA_INCLUDES=$includes LOCKSTEP_CUDA_LIBRARIES=$libraries
}

set_up_toolkit() {
  ensure_environment "cuda-$1"
  take_toolkit "$(environment_path "cuda-$1")" || die "$NO_CUDA"
}

# No toolkit has cudnn-frontend's headers, and conda-forge has no package of them. NVIDIA's wheel does.
ensure_cudnn_frontend() {
  local pins=$ROOT/tools/env/cudnn-frontend.txt prefix
  prefix=$CACHE/cudnn-frontend-$(sha256sum <"$pins" | cut -c1-12)
  export LOCKSTEP_CUDNN_FRONTEND=$prefix
  [[ -e $prefix/.complete ]] && return
  (
    flock 9
    [[ -e $prefix/.complete ]] && exit
    say "installing cudnn-frontend's headers in $prefix"
    rm -rf "$prefix"
    quietly "$ENV/bin/python" -m pip install --no-deps --no-compile --only-binary :all: \
      --require-hashes --requirement "$pins" --target "$prefix" ||
      die "pip could not install tools/env/cudnn-frontend.txt; LOCKSTEP_CUDA=none skips the GPU plugins"
    find "$prefix" -mindepth 1 -maxdepth 1 ! -name include ! -name '*.dist-info' -exec rm -rf {} +
    touch "$prefix/.complete"
  ) 9>"$CACHE/environment.lock"
}

# Sets CUDA_HOME; or leaves it empty, with the reason in NO_CUDA.
choose_toolkit() {
  local installed=${CUDA_HOME:-/usr/local/cuda} nvcc
  if [[ -z ${CUDA_HOME:-} ]] && nvcc=$(command -v nvcc); then
    installed=$(dirname "$(dirname "$(readlink -f "$nvcc")")")
  fi
  CUDA_HOME=
  case ${LOCKSTEP_CUDA:-auto} in
    auto) take_toolkit "$installed" || true ;;
    required) take_toolkit "$installed" || set_up_toolkit 12 ;;
    12 | 13) set_up_toolkit "$LOCKSTEP_CUDA" ;;
    none) NO_CUDA="LOCKSTEP_CUDA is none" ;;
    /*) take_toolkit "$LOCKSTEP_CUDA" || die "$NO_CUDA" ;;
    *) die "LOCKSTEP_CUDA must be auto, required, 12, 13, none, or a toolkit's full path" ;;
  esac
  [[ -z $CUDA_HOME ]] || ensure_cudnn_frontend
}

say_if_gpus_are_skipped() {
  [[ -n $CUDA_HOME ]] || say "skipping the GPU plugins: $NO_CUDA; LOCKSTEP_CUDA=12 or 13 sets one up"
}

check_machine_code() {
  [[ -n $CUDA_HOME ]] || { say_if_gpus_are_skipped && return; }
  ensure_environment disassembler
  build_quietly //backends/cuda:cuda.so
  PATH=$(environment_path disassembler)/bin:$PATH "$ENV/bin/python" -B tools/machine_code.py \
    --demangler "$ENV/bin/x86_64-conda-linux-gnu-c++filt" \
    "$(bazel info bazel-bin 2>/dev/null)/backends/cuda/cuda.so"
}
