# The toolkit for LOCKSTEP_CUDA=12. What it builds runs on drivers from 525.
channels: [conda-forge]
dependencies:
  - cuda-version=12.9
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - libcublas-dev
  - libcudnn-dev>=9.10.2,<10  # cudnn-frontend refuses attention on 9.10.0 and 9.10.1.
  - nccl=2
