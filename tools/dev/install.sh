# shellcheck shell=bash
# Copies built programs out of the build's cache, so that they run without it.

# Copies the libraries that $1 takes from the environment to $2/lib/lockstep. They already look for
# each other in their own folder.
install_libraries() {
  local library
  mkdir -p "$2/lib/lockstep"
  ldd "$1" | sed -n 's/.* => \(.*\) (0x.*/\1/p' | while read -r library; do
    if [[ $library == "$ENV"/* ]]; then install -m 644 "$library" "$2/lib/lockstep/"; fi
  done
}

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

run_install() {
  [[ $# -eq 1 ]] || die "usage: ./dev install PREFIX"
  local name
  build_program --plugins
  install_program "$PROGRAM" "$1"
  rm -f "$1"/lib/lockstep/plugins/{cuda,nccl}.so # An earlier build's would not fit.
  for name in ${CUDA_HOME:+cuda nccl}; do install_plugin "${PROGRAM%/*}/plugins/$name.so" "$1"; done
  # It must use the Open MPI whose mpirun starts the job, so ours stays behind.
  install -D -m 644 -t "$1/lib/lockstep/plugins" "${PROGRAM%/*}/plugins/mpi.so"
  "$ENV/bin/patchelf" --set-rpath "\$ORIGIN/.." "$1/lib/lockstep/plugins/mpi.so"
  "$1/bin/lockstep" --help >/dev/null || die "$1/bin/lockstep does not run"
  say "installed $1/bin/lockstep"
}
