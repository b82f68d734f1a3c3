# shellcheck shell=bash
# Packs the programs and scripts that check Lockstep on a GPU machine with no Bazel and no network.

GPU_CHECK_LIMIT_MIB=50

# Prints the sonames of the NVIDIA libraries that the plugins in the folder $1 need.
nvidia_sonames() {
  local linked major part
  linked=$(for part in cuda nccl; do "$ENV/bin/patchelf" --print-needed "$1/$part.so"; done |
    grep -E '^lib(cu(dart|blas|dnn)|nccl|nvrtc)')
  major=$(sed -n 's/^libcublasLt\.so\.//p' <<<"$linked" | sort -u)
  [[ -n $major ]] || die "$1/cuda.so does not link cuBLASLt, so its CUDA version is unknown"
  # cuDNN opens its own parts and NVRTC only when it first needs them.
  printf '%s\n' "$linked" "libnvrtc.so.$major" \
    libcudnn_{graph,heuristic,engines_precompiled,engines_runtime_compiled}.so.9 | LC_ALL=C sort -u
}

# Fills the folder $1, with $2 for temporary files.
assemble_gpu_check() {
  local bundle=$1 scratch=$2 plugins=$1/lib/lockstep/plugins built program
  install_runtime "$bundle"
  rm "$plugins/mpi.so"
  build_quietly //tests/ops:ops_test //tests/cuda:cuda_test
  built=$(bazel info bazel-bin 2>/dev/null)
  # strip can break a file that patchelf has changed, so it starts from Bazel's.
  for program in launcher/lockstep tests/ops/ops_test tests/cuda/cuda_test; do
    "$ENV/bin/x86_64-conda-linux-gnu-strip" -o "$scratch/${program##*/}" "$built/$program"
    install_program "$scratch/${program##*/}" "$bundle"
  done
  # Most of this library is debugging information.
  "$ENV/bin/x86_64-conda-linux-gnu-strip" --strip-debug "$bundle/lib/lockstep/libstdc++.so.6"
  # `run` chooses NVIDIA's libraries; this machine's toolkit must not stand in for a missing one.
  chmod u+w "$plugins"/*.so
  "$ENV/bin/patchelf" --set-rpath "\$ORIGIN/.." "$plugins"/*.so
  nvidia_sonames "$plugins" >"$bundle/nvidia-libraries.txt"
  mkdir "$bundle/launcher"
  ln -s ../bin/lockstep "$bundle/launcher/lockstep"
  install -m 755 "$ROOT/tools/gpu_check/run" "$bundle/run"
  install -m 644 -t "$bundle" "$ROOT"/tools/gpu_check/*.sh
  install -D -m 644 -t "$bundle/tools/gpu_check" "$ROOT"/tools/gpu_check/*.py
  install -D -m 644 -t "$bundle/tools/measure" "$ROOT"/tools/measure/{runs,torch_families,torch_job}.py
  (cd "$ROOT" && find python -name '*.py') | install_listed "$ROOT" "$bundle"
  install -D -m 644 -t "$bundle/tests/pytorch" "$ROOT"/tests/pytorch/{carrier_check,every_collective,ranks}.py
  install -D -m 644 -t "$bundle/configs/workloads" "$ROOT"/configs/workloads/{cnn,mlp}.yaml
}

# Unpacks the archive $1 in the new folder $2 and runs it on the CPU. The rows that need PyTorch
# take the environment of `./dev bench`, if that has been installed.
rehearse_gpu_check() {
  local bundle=$2/gpu-check file resolved strays peers python=$ENV/bin/python
  mkdir "$2"
  "$ENV/bin/python" -m tarfile --filter tar --extract "$1" "$2" # This machine may have no xz.
  for file in "$bundle"/bin/* "$bundle"/lib/lockstep/{*.so*,{comm,plugins}/*.so}; do
    resolved=$(env -i "$(command -v ldd)" "$file")
    strays=$(grep -F -e "=> $CACHE/" -e "not found" <<<"$resolved" |
      grep -vFf <(sed 's/$/ => not found/' "$bundle/nvidia-libraries.txt")) || true
    [[ -z $strays ]] || die "${file#"$bundle"/} needs libraries that the bundle lacks:"$'\n'"$strays"
  done
  peers=$(environment_path peers)
  [[ ! -e $peers/.complete ]] || python=$peers/bin/python
  (cd "$bundle" && env -i PYTHON="$python" OUT="$2/results" \
    ./run --device cpu checks shards backend losses speed {llama,resnet50,cnn}-pytorch sanitizers) ||
    die "the bundle failed its rehearsal on the CPU"
}

run_gpu_check() (
  [[ $# -eq 0 || $* == --rehearse ]] || die "usage: ./dev gpu-check [--rehearse]"
  [[ -n $CUDA_HOME ]] ||
    die "no CUDA toolkit was found; set LOCKSTEP_CUDA=12 or LOCKSTEP_CUDA=13 to have one set up"
  archive=$ROOT/dist/gpu-check.tar.xz
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  rm -f "$archive"
  assemble_gpu_check "$scratch/gpu-check" "$scratch"
  "$ENV/bin/python" -B "$ROOT/tools/package/pack_bundle.py" "$scratch/gpu-check" "$scratch/archive" \
    --cache "$CACHE/gpu-check"
  bytes=$(stat -c %s "$scratch/archive")
  size=$(numfmt --to=iec-i --suffix=B --format=%.1f "$bytes")
  ((bytes < GPU_CHECK_LIMIT_MIB << 20)) ||
    die "the bundle takes $size, and must stay under $GPU_CHECK_LIMIT_MIB MiB"
  install -D -m 644 "$scratch/archive" "$archive"
  say "wrote $archive ($size); on the GPU machine: tar -xf gpu-check.tar.xz && gpu-check/run"
  if [[ $# -eq 1 ]]; then rehearse_gpu_check "$archive" "$scratch/another place"; fi
)
