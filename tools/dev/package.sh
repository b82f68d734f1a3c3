# shellcheck shell=bash
# Packs an installation into an archive that runs from any folder of any machine, and into a wheel.

assemble_package() {
  local plugins=$1/lib/lockstep/plugins
  install_all "$1"
  install_licenses "$1"
  # NVIDIA's libraries are then the target's, wherever this machine has its own.
  "$ENV/bin/patchelf" --set-rpath "\$ORIGIN/.." "$plugins"/*.so
  forget_environment "$1"/bin/lockstep "$1"/lib/lockstep/liblockstep.so.* "$plugins"/*.so
}

# write_archive FOLDER ARCHIVE
write_archive() {
  tar -c --sort=name --owner=0 --group=0 --numeric-owner --mode=a+rX,go-w -C "${1%/*}" "${1##*/}" |
    gzip >"$2"
}

# write_wheel FOLDER OUTPUT_FOLDER. pyproject.toml and tools/package/wheel_hook.py describe the wheel.
write_wheel() {
  LOCKSTEP_ASSEMBLED=$1 quietly "$(environment_path wheel)/bin/python" -B -m hatchling build \
    --target wheel --directory "$2"
}

# Writes both in dist/, from the folder $1/lockstep, and sets ARCHIVE and WHEEL to their paths.
write_packages() {
  local archiver file
  ensure_environment wheel
  assemble_package "$1/lockstep"
  write_archive "$1/lockstep" "$1/archive" &
  archiver=$!
  write_wheel "$1/lockstep" "$1"
  wait "$archiver"
  ARCHIVE=$ROOT/dist/lockstep-linux-x86_64.tar.gz
  WHEEL=$ROOT/dist/$(basename "$1"/*.whl)
  rm -f "$ROOT"/dist/lockstep-*.whl # So that this pattern names one file.
  install -D -m 644 "$1/archive" "$ARCHIVE"
  install -m 644 "$1"/*.whl "$WHEEL"
  for file in "$ARCHIVE" "$WHEEL"; do
    say "wrote $file ($(stat -c %s "$file" | numfmt --to=iec-i --suffix=B))"
  done
}

run_package() (
  if [[ $# -eq 2 && $1 == --folder ]]; then # For pip's builds, which write the wheel themselves.
    assemble_package "$2"
    exit
  fi
  [[ $# -eq 0 || $* == --check ]] || die "usage: ./dev package [--check]"
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  write_packages "$scratch"
  if [[ $# -eq 0 ]]; then
    say "to install it: pip install 'dist/${WHEEL##*/}[text]'"
    exit
  fi
  CXX=${CXX:-$(command -v c++ || echo "$ENV/bin/g++")} PATH=$PATH:$ENV/bin \
    "$ROOT/tools/package/check.sh" "$ARCHIVE" "$CACHE"
  PATH=$PATH:$ENV/x86_64-conda-linux-gnu/bin \
    "$ROOT/tools/package/check_wheel.sh" "$WHEEL" "$scratch/lockstep" "$ENV/bin/python" "$ENV/bin/mpirun"
)
