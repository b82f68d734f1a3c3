# shellcheck shell=bash
# Fuzzes the parsers with libFuzzer, AddressSanitizer and UBSan. The build's GCC has no libFuzzer, so
# the linters' Clang compiles just the parsers.

FUZZ_TARGETS=(csv graph idx image jsonl npy record safetensors tokens yaml)
FUZZ_SOURCES=(
  core/base/{attrs,file,params,resources,text}.cc
  core/data/{data_record,image_settings,tokenizer}.cc
  core/data/formats/{array_formats,text_encoding,token_file}.cc
  core/data/formats/image/{bmp,codecs,decode,exif,jpeg,lines,pixel_lease,png,resize,tiff,webp}.cc
  core/data/formats/csv/{cell_table,cells,columns,csv_table,dialect,header,json_lines}.cc
  core/data/formats/csv/{other_formats,reader,survey,table,values}.cc
  core/model/graph_file.cc
  core/tensor/{convert,safetensors,tensor_spec}.cc
  launcher/job_file/yaml_tree.cc
  tests/fuzz/{fuzzer,targets,writers}.cc
)

fuzz_clang() {
  local compilers=("$ENV"/bin/clang++-[0-9]*)
  "${compilers[0]}" --target=x86_64-conda-linux-gnu --gcc-toolchain="$ENV" \
    --sysroot="$ENV/x86_64-conda-linux-gnu/sysroot" -fsanitize=fuzzer,address,undefined \
    -fno-sanitize=vptr,function -fno-sanitize-recover=undefined "$@"
}

# Writes $1/fuzzer. An object is named after its preprocessed source, so it is never stale.
build_fuzzer() {
  local source object libraries objects=()
  local flags=(-std=c++20 -O1 -gline-tables-only -DNDEBUG -DHWY_COMPILE_ONLY_STATIC -I. -isystem "$ENV/include")
  mkdir -p "$1/objects"
  for source in "${FUZZ_SOURCES[@]}"; do
    object=$1/objects/$(fuzz_clang "${flags[@]}" -E "$source" | sha256sum | cut -c1-20).o
    [[ -e $object ]] || { say "compiling $source" && fuzz_clang "${flags[@]}" -c "$source" -o "$object"; }
    objects+=("$object")
  done
  read -ra libraries < <(PKG_CONFIG_LIBDIR=$ENV/lib/pkgconfig PKG_CONFIG_PATH='' "$ENV/bin/pkg-config" \
    --libs absl_check absl_cord absl_statusor absl_str_format absl_strings yaml-cpp libhwy libjpeg libpng \
    libtiff-4 libturbojpeg libwebpdemux libwebp)
  fuzz_clang "${objects[@]}" "${libraries[@]}" -liconv -lutf8_validity -lutf8proc -lz -Wl,-rpath,"$ENV/lib" -o "$1/fuzzer"
}

# ./dev fuzz [SECONDS [TARGET...]]. Each target's corpus is kept from run to run.
run_fuzzers() {
  local seconds=${1:-30} targets=("${@:2}") folder=$CACHE/fuzz name
  [[ $seconds =~ ^[1-9][0-9]*$ ]] || die "usage: ./dev fuzz [SECONDS [TARGET...]]"
  ((${#targets[@]})) || targets=("${FUZZ_TARGETS[@]}")
  for name in "${targets[@]}"; do
    [[ " ${FUZZ_TARGETS[*]} " == *" $name "* ]] || die "no target '$name'; there are ${FUZZ_TARGETS[*]}"
  done
  build_fuzzer "$folder"
  for name in "${targets[@]}"; do
    mkdir -p "$folder/corpus/$name"
    # The prebuilt libraries share containers with instrumented code.
    if ! LOCKSTEP_FUZZ_TARGET=$name ASAN_OPTIONS=detect_container_overflow=0 "$folder/fuzzer" \
      -max_total_time="$seconds" -max_len=4096 -timeout=20 -artifact_prefix="$folder/$name-" \
      "$folder/corpus/$name" 2>"$folder/$name.log"; then
      tail -n 50 "$folder/$name.log" >&2
      die "$name failed; repeat it with LOCKSTEP_FUZZ_TARGET=$name $folder/fuzzer FILE"
    fi
    echo "$name: $(sed -n 's/^#\([0-9]*\).*DONE *cov: \([0-9]*\).*/\1 inputs, \2 edges/p' "$folder/$name.log"), clean"
  done
}
