# PyTorch with Hugging Face's libraries, for `./dev parity-models` and `./dev bench-loader`. Building
# and testing do not need them. PyTorch is older than in peers.yaml, since timm needs a torchvision
# that was built for it.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch-cpu=2.10.0
  - numpy=2
  - peft=0.18
  - pyarrow
  - pyyaml=6
  - safetensors
  - scikit-learn=1
  - timm=1.0
  - tokenizers=0.22
  - transformers=5.9
