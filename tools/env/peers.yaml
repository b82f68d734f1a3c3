# PyTorch, PEFT and Open MPI, to measure and compare with. Building and testing do not need them.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - openmpi=5
  - mpi4py=4
  - numpy=2
  - peft=0.18
  - transformers=5.9
  - pyyaml=6
  - safetensors
