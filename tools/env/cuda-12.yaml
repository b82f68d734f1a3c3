# The toolkit for LOCKSTEP_CUDA=12. What it builds runs on drivers from 525.
channels: [conda-forge]
dependencies:
  - cuda-version=12.9
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - libcublas-dev
  - libcudnn-dev=9
  - nccl=2
