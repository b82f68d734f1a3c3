# The toolkit for LOCKSTEP_CUDA=13. What it builds runs on drivers from 580.
channels: [conda-forge]
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - libcublas-dev
  - libcudnn-dev=9
  - nccl=2
