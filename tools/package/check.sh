#!/usr/bin/env bash
# Uses an archive as a stranger would: unpacks it, trains, and builds the examples with $CXX.
#
#   check.sh ARCHIVE [FOLDER...]     No file in it may name one of the folders.
set -euo pipefail

ARCHIVE=$(readlink -f "$1")
shift
NOBODY=65534
# shellcheck source=tools/package/checking.sh
source "$(dirname "$0")/checking.sh"
chmod 755 "$SCRATCH"
BARE=$SCRATCH/bare # A whole machine: glibc, and a home folder.
HOME_FOLDER="/home/a user"
PREFIX=$BARE$HOME_FOLDER/lockstep
MANUAL=$PREFIX/share/lockstep

unpack() {
  local user=()
  mkdir -p "$BARE$HOME_FOLDER"
  if ((EUID == 0)); then
    chown "$NOBODY" "$BARE$HOME_FOLDER"
    user=(setpriv --reuid "$NOBODY" --regid "$NOBODY" --clear-groups)
  fi
  "${user[@]}" tar -xz -C "$BARE$HOME_FOLDER" <"$ARCHIVE"
}

check_contents() {
  local folder file
  for folder in "$@"; do
    ! grep -rlF "$folder/" "$PREFIX/bin" "$PREFIX/lib" || fail "those files name $folder"
  done
  for file in "$PREFIX"/lib/lockstep/plugins/*.so; do
    ! env -i "$(command -v ldd)" "$file" | grep 'not found' | grep -vE 'lib(mpi|cu|nccl)' ||
      fail "${file##*/} lacks those libraries"
  done
  for file in lib/lockstep/plugins/mpi.so share/lockstep/configs/fashion_cnn.yaml \
    share/bash-completion/completions/lockstep share/lockstep/{job.schema.json,CHANGELOG.md} \
    share/lockstep/{tools/tokens.py,python/lockstep/service.py} \
    share/lockstep/licenses/{README.md,onednn/LICENSE,libgomp/COPYING3}; do
    [[ -s $PREFIX/$file ]] || fail "the archive lacks $file"
  done
  pass "the archive is whole, and does not name the build's folders"
}

# Runs the command with $BARE as its root, as an ordinary user, with an empty environment. The mounts
# exist only in its own namespace.
# shellcheck disable=SC2016,SC2329 # The inner shell expands them; `quietly` calls it.
on_bare_machine() {
  "${UNSHARE[@]}" sh -ec '
    mount --rbind /proc "$0/proc"
    for file in /dev/null /dev/urandom; do mount --bind "$file" "$0$file"; done
    exec env -i "$@"' "$BARE" "$(PATH=$PATH:/usr/sbin:/sbin command -v chroot)" \
    "${CHROOT[@]}" "$BARE" "$@"
}

check_training() {
  local run=(on_bare_machine) home=$HOME_FOLDER where="where there is only glibc"
  UNSHARE=(unshare --mount) CHROOT=(--userspec "+$NOBODY:+$NOBODY" --groups "")
  ((EUID == 0)) || UNSHARE=(unshare --mount --map-root-user) CHROOT=()
  if "${UNSHARE[@]}" true 2>/dev/null; then
    mkdir "$BARE"/{dev,proc}
    touch "$BARE"/dev/{null,urandom}
    env -i "$(command -v ldd)" "$PREFIX/bin/lockstep" |
      grep -oE '(^|\s)/\S*/(ld-linux-x86-64|lib(c|dl|m|pthread|resolv|rt))\.so\.[0-9]' |
      xargs cp --parents --target-directory "$BARE"
  else
    run=(env -i) home=$BARE$HOME_FOLDER where="but not in isolation, for lack of mount namespaces"
  fi
  quietly "${run[@]}" "$home/lockstep/bin/lockstep" train -n 2 --output "$home/run" \
    "$home/lockstep/share/lockstep/configs/formats/text.yaml" \
    --set "data.train.path=$home/lockstep/share/lockstep/docs/job-file.md"
  expect_training_on_2_ranks "$BARE$HOME_FOLDER/run"
  pass "it trains on 2 ranks with an empty environment, $where"
}

# Runs the shell commands under the heading $1 of docs/dev/plugins.md, in a new folder $2.
follow_manual() {
  local commands
  commands=$(sed -n "/^## $1\$/,/^## /p" "$MANUAL/docs/dev/plugins.md" |
    awk '/^```/ { inside = /sh$/; next } inside')
  [[ -n $commands ]] || fail "docs/dev/plugins.md has no commands under '$1'"
  mkdir "$2" && cd "$2"
  quietly env LOCKSTEP="$PREFIX" PATH="$PREFIX/bin:$PATH" \
    bash -ec "c++() { command \"\${CXX:-c++}\" \"\$@\"; }; $commands"
}

# With beta held at 1, swish is the built-in silu.
check_plugin() {
  follow_manual "A plugin" "$SCRATCH/my plugin"
  cd plugin
  expect_training_on_2_ranks runs/job
  sed 's/{type: swish.*/{type: silu}/' job.yaml >silu.yaml
  quietly env -i "$PREFIX/bin/lockstep" train silu.yaml -n 1 --set plugins=null
  quietly env -i "$PREFIX/bin/lockstep" train job.yaml -n 2 --output runs/frozen \
    --set model.freeze=act.beta
  paste <(losses runs/frozen) <(losses runs/silu) |
    awk '($1 - $2) ^ 2 < 1e-8 { ++same } END { exit !(NR > 1 && same == NR) }' ||
    fail "the plugin's losses are not those of silu"
  pass "the plugin builds, and trains as the built-in layer does"
  LC_ALL=C sed -i 's/liblockstep\.so\.[1-9]/liblockstep.so.0/' swish.so
  ! "$PREFIX/bin/lockstep" check job.yaml >"$SCRATCH/log" 2>&1 || fail "an old plugin was loaded"
  expect_in_log 'liblockstep.so.0.*rebuild it'
  pass "a plugin for another version is refused"
}

check_program() {
  follow_manual "A C++ program" "$SCRATCH/my program"
  expect_in_log '^sum of x \+ rank: 10 14 18$'
  expect_in_log '^x after each rank adds 0.5: 3 4 5$'
  expect_in_log '^step 200: accuracy (0\.9|1$)'
  pass "the program builds, reduces and trains"
}

check_unfit_flags_are_refused() {
  local flag
  for flag in -std=c++17 -D_GLIBCXX_USE_CXX11_ABI=0 -D_GLIBCXX_DEBUG; do
    ! "${CXX:-c++}" -std=c++20 "$flag" -isystem "$PREFIX/include/lockstep" -fsyntax-only \
      -x c++ - <<<'#include "lockstep/compiler.h"' 2>"$SCRATCH/log" || fail "$flag was accepted"
    expect_in_log 'error: .*"Lockstep'
  done
  pass "flags that change the ABI are refused"
}

check_pkg_config() {
  local flags
  # Without -r, which undoes pkg-config's escaping of spaces.
  # shellcheck disable=SC2162
  read -a flags < <(PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig pkg-config --cflags --libs lockstep)
  quietly "${CXX:-c++}" -std=c++20 -o "$SCRATCH/nothing" -x c++ - "${flags[@]}" <<'END'
#include "lockstep/thread_group.h"
int main() { return !lockstep::RunThreadGroup(2, [](auto& group) { return group.health(); }).ok(); }
END
  quietly env -i "$SCRATCH/nothing"
  pass "pkg-config's flags build a program"
}

unpack
check_contents "$@"
check_training
check_plugin
check_program
check_unfit_flags_are_refused
check_pkg_config
