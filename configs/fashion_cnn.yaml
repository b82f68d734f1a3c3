# A small convolutional network for Fashion-MNIST. `./dev demo` fetches the data and trains this.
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
  normalize: {mean: 72.9, std: 90.0}  # Of the training pixels, which run from 0 to 255.
model:
  layers:
    - {type: conv2d, name: conv1, out_channels: 32, kernel_size: 3, padding: 1}
    - {type: relu}
    - {type: max_pool2d, kernel_size: 2}
    - {type: conv2d, name: conv2, out_channels: 64, kernel_size: 3, padding: 1}
    - {type: relu}
    - {type: max_pool2d, kernel_size: 2}
    - {type: flatten}
    - {type: linear, name: fc1, out_features: 128}
    - {type: relu}
    - {type: dropout, p: 0.2}
    - {type: linear, name: fc2, out_features: 10}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.01}
schedule: {type: cosine, warmup_steps: 50}
train:
  batch_size: 128  # For all ranks together.
  epochs: 3
