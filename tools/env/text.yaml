# transformers and pyarrow without PyTorch, for `./dev text-check`. `./dev test` does not need them.
channels: [conda-forge]
dependencies:
  - jinja2=3.1
  - pyarrow=22
  - python=3.13
  - tokenizers=0.22
  - transformers=5.9
