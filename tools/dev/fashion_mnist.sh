# shellcheck shell=bash
# Fetches Fashion-MNIST (Zalando Research, MIT licence) into the cache and copies it to data/.

FASHION_MNIST_URL=https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion

# SHA-256 of the unpacked bytes, which are the same whoever compressed them.
declare -A FASHION_MNIST_SUMS=(
  ["train-images-idx3-ubyte.gz"]=c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888
  ["train-labels-idx1-ubyte.gz"]=bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9
  ["t10k-images-idx3-ubyte.gz"]=5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b
  ["t10k-labels-idx1-ubyte.gz"]=0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34
)

holds_fashion_mnist() {
  local name
  for name in "${!FASHION_MNIST_SUMS[@]}"; do
    [[ $(gzip -dc "$1/$name" 2>/dev/null | sha256sum) == "${FASHION_MNIST_SUMS[$name]} "* ]] ||
      return 1
  done
}

copy_fashion_mnist() {
  local name
  mkdir -p "$2"
  for name in "${!FASHION_MNIST_SUMS[@]}"; do cp --remove-destination "$1/$name" "$2/"; done
}

# Unpacks Debian's package in the folder $1. Private package lists make root unnecessary.
fashion_mnist_from_debian() (
  command -v apt-get && cd "$1" && mkdir -p lists/partial apt-cache || exit
  private=(-o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1/apt-cache")
  apt-get download dataset-fashion-mnist ||
    { apt-get "${private[@]}" update && apt-get "${private[@]}" download dataset-fashion-mnist; } ||
    exit
  dpkg -x dataset-fashion-mnist_*.deb . && copy_fashion_mnist usr/share/datasets/fashion-mnist .
) >/dev/null 2>&1

fashion_mnist_from_publisher() {
  local name
  for name in "${!FASHION_MNIST_SUMS[@]}"; do
    PATH=$ENV/bin:$PATH download "$FASHION_MNIST_URL/$name" "$1/$name" || return
  done
}

fetch_fashion_mnist() {
  local target=$ROOT/data/fashion-mnist cached=$CACHE/fashion-mnist scratch source
  holds_fashion_mnist "$target" && return
  for source in debian publisher; do
    holds_fashion_mnist "$cached" && break
    say "fetching Fashion-MNIST ($source)"
    scratch=$(mktemp -d)
    if "fashion_mnist_from_$source" "$scratch" && holds_fashion_mnist "$scratch"; then
      copy_fashion_mnist "$scratch" "$cached"
    fi
    rm -rf "$scratch"
  done
  holds_fashion_mnist "$cached" ||
    die "could not fetch Fashion-MNIST; put the four .gz files of $FASHION_MNIST_URL in $target"
  copy_fashion_mnist "$cached" "$target"
}
