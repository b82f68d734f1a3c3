# shellcheck shell=bash
# Installs the pinned environments of tools/env, without root, and runs Bazel in them.

MICROMAMBA_URL=https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/micromamba-linux-64

# Prints an environment's packages, one a line.
packages() { sed -n 's/^ *- \([^ ]*\).*/\1/p' "$ROOT/tools/env/$1.yaml"; }

# An environment's folder is named after its packages, so a changed pin gives a new one.
environment_path() { echo "$CACHE/env-$1-$(packages "$1" | sha256sum | cut -c1-12)"; }

download() {
  if command -v curl >/dev/null; then
    curl --fail --silent --show-error --location --connect-timeout 20 --output "$2" "$1"
  else
    wget --quiet --timeout 20 --tries 2 --output-document "$2" "$1"
  fi
}

fetch_micromamba() {
  local file=$CACHE/micromamba.partial
  download "$MICROMAMBA_URL" "$file" && download "$MICROMAMBA_URL.sha256" "$file.sha256" &&
    [[ $(sha256sum <"$file" | cut -c1-64) == "$(cut -c1-64 "$file.sha256")" ]] &&
    chmod +x "$file" && mv "$file" "$CACHE/micromamba"
}

# Prints the package manager to use.
find_installer() {
  local name
  for name in micromamba mamba conda "$CACHE/micromamba"; do
    command -v "$name" && return
  done
  fetch_micromamba 2>/dev/null ||
    die "could not download micromamba; install micromamba, mamba or conda and run this again"
  echo "$CACHE/micromamba"
}

ensure_environment() {
  local prefix
  prefix=$(environment_path "$1")
  [[ -e $prefix/.complete ]] && return
  [[ $(uname -sm) == "Linux x86_64" ]] || die "Lockstep builds on Linux on x86-64 only"
  [[ $CACHE != *[[:space:]]* ]] ||
    die "the compiler cannot live in '$CACHE'; set LOCKSTEP_CACHE to a path without spaces"
  mkdir -p "$CACHE"
  (
    flock 9
    [[ -e $prefix/.complete ]] && exit
    installer=$(find_installer) || exit
    say "installing the $1 environment in $prefix"
    rm -rf "$prefix"
    # The one form in which all three installers leave the user's other channels out.
    mapfile -t wanted < <(packages "$1")
    MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$CACHE/mamba} quietly "$installer" create --yes --quiet \
      --prefix "$prefix" --override-channels --channel conda-forge "${wanted[@]}" ||
      die "$installer could not install tools/env/$1.yaml"
    touch "$prefix/.complete"
  ) 9>"$CACHE/environment.lock"
}

# bazel-real, because the package's `bazel` wrapper splits arguments at spaces. Only the helper
# programs that the package ships unpacked can find their libraries, hence the install base.
bazel() {
  local verb=${1:-help}
  shift || true
  (
    cd "$ROOT" || exit
    export LOCKSTEP_ENV=$ENV JAVA_HOME=$ENV/lib/jvm BAZEL_DO_NOT_DETECT_CPP_TOOLCHAIN=1
    options=()
    case $verb in
      build | test | run) options=(--disk_cache="$CACHE/bazel-cache") ;;
    esac
    install_bases=("$ENV"/share/bazel/install/*/)
    exec "$ENV/bin/bazel-real" --install_base="${install_bases[0]%/}" \
      --output_user_root="$CACHE/bazel" --max_idle_secs=1800 "$verb" "${options[@]}" "$@"
  )
}
