# For `./dev machine-code`. These also read what older toolkits have built.
channels: [conda-forge]
dependencies:
  - cuda-cuobjdump=13.0
  - cuda-nvdisasm=13.0
