# shellcheck shell=bash
# Copies built programs out of the build's cache, so that they run without it. docs/install.md
# describes the layout.

# Overwrites the environment's path in the given files with one of the same length that leads
# nowhere. OpenSSL would otherwise read its configuration from there, on any machine.
forget_environment() {
  "$ENV/bin/python" -B "$ROOT/tools/package/forget_path.py" "$ENV" "$@"
}

# Prints the libraries that the given files take from the environment.
environment_libraries() {
  ldd "$@" | sed -n 's/.* => \(.*\) (0x.*/\1/p' | while read -r library; do
    if [[ $library == "$ENV"/* ]]; then echo "$ENV/lib/${library##*/}"; fi
  done | sort -u
}

# Copies those of $1 to $2/lib/lockstep. They already look for each other in their own folder.
install_libraries() {
  local libraries
  mapfile -t libraries < <(environment_libraries "$1")
  install -D -m 644 -t "$2/lib/lockstep" "${libraries[@]}"
  forget_environment "${libraries[@]/#"$ENV/lib"/"$2/lib/lockstep"}"
}

# An RPATH, unlike a RUNPATH, also serves the plugins that the program loads.
install_program() {
  install_libraries "$1" "$2"
  install -D -m 755 -t "$2/bin" "$1"
  "$ENV/bin/patchelf" --force-rpath --set-rpath "\$ORIGIN/../lib/lockstep" "$2/bin/${1##*/}"
}

# NVIDIA's libraries stay where they are. LD_LIBRARY_PATH can name others.
install_plugin() {
  local folders target=$2/lib/lockstep/plugins/${1##*/}
  install_libraries "$1" "$2"
  install -D -m 644 "$1" "$target"
  folders=$("$ENV/bin/patchelf" --print-rpath "$1" | tr : '\n' | grep -vF -e "$ENV" -e ORIGIN | paste -sd:)
  "$ENV/bin/patchelf" --set-rpath "\$ORIGIN/..:$folders" "$target"
}

# The library of torch.distributed's back end. PyTorch's process may hold other releases of OpenSSL
# and of the C++ library, which the loader would take for ours. So it gets copies under new names.
install_comm_library() {
  local built=${PROGRAM%/*}/comm/liblockstep_comm.so folder=$1/lib/lockstep/comm library renames=()
  rm -rf "$folder"
  install -D -m 644 -t "$folder" "$built"
  while read -r library; do
    "$ENV/bin/x86_64-conda-linux-gnu-strip" --strip-unneeded -o "$folder/lockstep-${library##*/}" "$library"
    renames+=(--replace-needed "${library##*/}" "lockstep-${library##*/}")
  done < <(environment_libraries "$built")
  for library in "$folder"/*; do
    "$ENV/bin/patchelf" "${renames[@]}" "$library"
    "$ENV/bin/patchelf" --set-soname "${library##*/}" "$library"
    "$ENV/bin/patchelf" --force-rpath --set-rpath "\$ORIGIN" "$library"
  done
  forget_environment "$folder"/*
}

# The program and its plugins, in the prefix $1.
install_runtime() {
  local name
  build_program --plugins
  install_program "$PROGRAM" "$1"
  install_comm_library "$1"
  rm -f "$1"/lib/lockstep/plugins/{cuda,nccl}.so # An earlier build's would not fit.
  for name in ${CUDA_HOME:+cuda nccl}; do install_plugin "${PROGRAM%/*}/plugins/$name.so" "$1"; done
  # It must use the Open MPI whose mpirun starts the job, so ours stays behind.
  install -D -m 644 -t "$1/lib/lockstep/plugins" "${PROGRAM%/*}/plugins/mpi.so"
  "$ENV/bin/patchelf" --set-rpath "\$ORIGIN/.." "$1/lib/lockstep/plugins/mpi.so"
  "$1/bin/lockstep" --help >/dev/null || die "$1/bin/lockstep does not run"
}

# Copies the files that standard input lists, from the folder $1 to the same places under $2.
install_listed() {
  mkdir -p "$2"
  tar -c -C "$1" --files-from - --mode=a=rX,u+w | tar -x -C "$2" --no-same-owner --touch
}

# The public headers with those that they include, and Abseil's.
install_headers() {
  (cd "$ROOT" && "$ENV/bin/x86_64-conda-linux-gnu-g++" -std=c++20 -I. -isystem "$ENV/include" \
    -MM -x c++ lockstep/*.h) | grep -oE '[a-z_/]+\.h\b' | sort -u |
    install_listed "$ROOT" "$1/include/lockstep"
  echo absl | install_listed "$ENV/include" "$1/include/lockstep"
}

# What -llockstep finds is a linker script, so that one flag brings Abseil too. It also puts our C++
# library before the compiler's, which may be older.
install_shared_library() {
  local built version soname
  build_quietly //lockstep:liblockstep.so
  built=${PROGRAM%/launcher/*}/lockstep/liblockstep.so
  version=$(sed -n 's/^#define LOCKSTEP_PLUGIN_VERSION //p' "$ROOT/core/plugin/plugin.h")
  soname=liblockstep.so.$version
  install_libraries "$built" "$1"
  install -m 644 "$built" "$1/lib/lockstep/$soname"
  "$ENV/bin/patchelf" --set-soname "$soname" "$1/lib/lockstep/$soname"
  "$ENV/bin/patchelf" --force-rpath --set-rpath "\$ORIGIN" "$1/lib/lockstep/$soname"
  {
    echo "/* GNU ld script */"
    echo "INPUT(lockstep/$soname lockstep/libstdc++.so.6 AS_NEEDED("
    environment_libraries "$built" | sed -n 's|.*/\(libabsl_.*\)|  lockstep/\1|p'
    echo "))"
  } >"$1/lib/liblockstep.so"
  mkdir -p "$1/lib/pkgconfig"
  sed "s/@VERSION@/$version/" "$ROOT/tools/package/lockstep.pc" >"$1/lib/pkgconfig/lockstep.pc"
}

# The manual, the examples and the Python package, laid out as in the checkout so that their links
# and paths hold.
install_manual() {
  (cd "$ROOT" && find README.md CHANGELOG.md CONTRIBUTING.md configs docs examples python \
    tools/tokens.py -type f ! -name BUILD.bazel ! -name '*.so' ! -path '*/runs/*' \
    ! -path '*/__pycache__/*') |
    install_listed "$ROOT" "$1/share/lockstep"
}

# What the program says of itself, for shells and editors.
install_descriptions() {
  mkdir -p "$1"/share/{bash-completion/completions,lockstep}
  "$1/bin/lockstep" completion bash >"$1/share/bash-completion/completions/lockstep"
  "$1/bin/lockstep" schema >"$1/share/lockstep/job.schema.json"
}

install_licenses() {
  "$ENV/bin/python" -B "$ROOT/tools/package/licenses.py" "$ENV" "$1/lib/lockstep" \
    "$1/share/lockstep/licenses"
  [[ -n $CUDA_HOME ]] || return 0
  cp -RT "$LOCKSTEP_CUDNN_FRONTEND"/*.dist-info/licenses "$1/share/lockstep/licenses/cudnn-frontend"
  printf '\n%s\n' "The CUDA plugin has code from NVIDIA's cudnn-frontend, under Apache-2.0 and MIT." \
    >>"$1/share/lockstep/licenses/README.md"
}

# All but the licences, in the prefix $1.
install_all() {
  install_runtime "$1"
  install_shared_library "$1"
  install_headers "$1"
  install_manual "$1"
  install_descriptions "$1"
}

run_install() {
  [[ $# -eq 1 && -n $1 && $1 != -* ]] || die "usage: ./dev install PREFIX"
  if ! mkdir -p "$1" || [[ ! -w $1 ]]; then die "cannot write to $1; choose another PREFIX"; fi
  install_all "$1"
  install_licenses "$1" || say "going on without the licences; do not pass this installation on"
  say "installed $1/bin/lockstep"
}
