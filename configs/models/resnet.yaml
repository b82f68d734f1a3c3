# A ResNet-18 a quarter as wide as usual, from scratch on Fashion-MNIST, which `./dev data` fetches.
seed: 1
data:
  train:
    format: idx
    inputs: data/fashion-mnist/train-images-idx3-ubyte.gz
    targets: data/fashion-mnist/train-labels-idx1-ubyte.gz
  eval:
    format: idx
    inputs: data/fashion-mnist/t10k-images-idx3-ubyte.gz
    targets: data/fashion-mnist/t10k-labels-idx1-ubyte.gz
  normalize: auto
model:
  type: resnet
  config: {depth: 18, width: 16, num_classes: 10, zero_init_residual: true}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 3e-3}
schedule: {type: cosine, warmup_steps: 50}
train: {batch_size: 128, epochs: 2}
