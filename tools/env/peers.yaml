# PyTorch, for `./dev bench` and `./dev parity`. Building and testing do not need it.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - numpy=2
  - pyyaml=6
  - safetensors
