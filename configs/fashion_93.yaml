# Four convolutions with batch norm, for over 93% on Fashion-MNIST. `./dev data` fetches the data.
extends: fashion_cnn.yaml
data:
  normalize: auto
  augment: {flip: true, crop_padding: 1}
model:
  layers:
    - {type: conv2d, name: conv1, out_channels: 32, kernel_size: 3, padding: 1, bias: false}
    - {type: max_pool2d, kernel_size: 2}  # Before the batch norm, which then has a quarter of the work.
    - {type: batch_norm2d, name: bn1}
    - {type: relu}
    - {type: conv2d, name: conv2, out_channels: 48, kernel_size: 3, padding: 1, bias: false}
    - {type: batch_norm2d, name: bn2}
    - {type: relu}
    - {type: conv2d, name: conv3, out_channels: 48, kernel_size: 3, padding: 1, bias: false}
    - {type: max_pool2d, kernel_size: 2}
    - {type: batch_norm2d, name: bn3}
    - {type: relu}
    - {type: conv2d, name: conv4, out_channels: 96, kernel_size: 3, padding: 1, bias: false}
    - {type: batch_norm2d, name: bn4}
    - {type: relu}
    - {type: flatten}
    - {type: linear, name: fc1, out_features: 128, bias: false}
    - {type: batch_norm1d, name: bn5}
    - {type: relu}
    - {type: linear, name: fc2, out_features: 10}
loss: {label_smoothing: 0.1}
optimizer: {lr: 4e-3, weight_decay: 0.05, no_decay: ["bn*", "*.bias"]}
schedule: {type: linear, warmup_steps: 300}
train: {epochs: 8}
