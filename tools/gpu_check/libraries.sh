# shellcheck shell=bash
# Finds NVIDIA's driver and libraries, and a Python, on the machine that is checked.

# Sets SCRIPT_PYTHON to one that can run the scripts, and HAS_PYTORCH to whether it has PyTorch. Sets
# `python_folders` to the folders of PyTorch's libraries, which an older Python may have too.
find_python() {
  local candidates candidate is_recent is_complete folders probe='
import glob, importlib.util, sys
has = importlib.util.find_spec
folders = [f for root in sys.path if root for f in sorted(glob.glob(glob.escape(root) + "/nvidia/*/lib"))]
print(int(sys.version_info >= (3, 12)), int(all(map(has, ["torch", "numpy", "safetensors"]))),
      ":".join(folders or [sys.prefix + "/lib"]) if has("torch") else "")'
  SCRIPT_PYTHON="" python_folders="" HAS_PYTORCH=0
  mapfile -t candidates < <(type -ap ${PYTHON:+"$PYTHON"} python3 python /opt/*/{,.venv/}bin/python3)
  for candidate in "${candidates[@]}"; do
    ((SECONDS < 30 && !HAS_PYTORCH)) || return
    read -r is_recent is_complete folders < <(timeout -s KILL 10 "$candidate" -c "$probe" 2>/dev/null) || continue
    : "${python_folders:=$folders}"
    if [[ $is_recent == 1 && (-z $SCRIPT_PYTHON || $is_complete == 1) ]]; then
      SCRIPT_PYTHON=$(realpath --no-symlinks "$candidate") # A virtual environment is known by its link.
      HAS_PYTORCH=$is_complete
    fi
  done
}

# A place is a list of folders joined by colons. Prints the first in the place $1 with the file $2.
folder_with() {
  local folders folder
  IFS=: read -ra folders <<<"$1"
  for folder in "${folders[@]}"; do
    [[ -n $folder && $folder != */stubs && -e $folder/$2 ]] && readlink -f "$folder" && return
  done
  return 1
}

# Prints the places that may hold the given sonames, those that hold the most first.
rank_places() {
  local toolkit place soname other count places=("${LD_LIBRARY_PATH:-}" "$system_folders")
  for toolkit in ${CUDA_HOME:+"$CUDA_HOME"} /usr/local/cuda /usr/local/cuda-*; do
    places+=("$toolkit/lib64:$toolkit/lib:$toolkit/targets/x86_64-linux/lib")
  done
  for place in "${places[@]}" "$python_folders"; do
    count=0
    for soname; do
      if folder_with "$place" "$soname" >/dev/null; then
        count=$((count + 1))
      elif [[ $soname == libcudart.* ]]; then
        # cuDNN and NCCL keep their sonames across CUDA versions, so the runtime beside them tells.
        for other in libcudart.so.{11,12,13,14}; do
          folder_with "$place" "$other" >/dev/null && continue 3
        done
      fi
    done
    echo "$count $place"
  done | sort -s -k1,1nr | cut -d' ' -f2-
}

# Links NVIDIA's libraries into the new folder $1, which then decides what the plugins load.
gather_libraries() {
  local sonames places soname place folder missing="" sources=""
  mkdir "$1"
  mapfile -t sonames <"$BUNDLE/nvidia-libraries.txt"
  mapfile -t places < <(rank_places "${sonames[@]}")
  for soname in "${sonames[@]}"; do
    # The parts of cuDNN come with libcudnn, never from another copy.
    if [[ ! -e $1/$soname && $soname != libcudnn_* ]]; then
      for place in "${places[@]}"; do
        folder=$(folder_with "$place" "$soname") || continue
        ln -sf "$folder/${soname%%.*}"*.so* "$1/"
        sources+=$'\n'"$soname from $folder"
        break
      done
    fi
    [[ -e $1/$soname ]] || missing+=" $soname"
  done
  if [[ -z $missing ]]; then
    add_row libraries ok - "${sources#$'\n'}"
  else
    add_row libraries FAILED - "missing:$missing; add their folders to LD_LIBRARY_PATH$sources"
  fi
}

# Containers and WSL mount the driver where only LD_LIBRARY_PATH leads.
find_driver() {
  local folder
  folder_with "${LD_LIBRARY_PATH:-}:$system_folders" libcuda.so.1 >/dev/null && return
  folder=$(folder_with /usr/local/nvidia/lib64:/usr/local/nvidia/lib:/usr/lib/wsl/lib libcuda.so.1) &&
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
}

# Fills the new folder $1, and adds a row that says where the libraries came from.
find_libraries() {
  system_folders=$(ldconfig -p 2>/dev/null | sed -n 's|.*x86-64.* => \(.*\)/[^/]*$|\1|p' | uniq |
    tr '\n' :)/usr/lib/x86_64-linux-gnu:/usr/lib64
  find_driver
  gather_libraries "$1"
}
