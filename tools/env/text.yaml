# transformers without PyTorch, for `./dev text-check`. Building and `./dev test` do not need it.
channels: [conda-forge]
dependencies:
  - jinja2=3.1
  - python=3.13
  - tokenizers=0.22
  - transformers=5.9
