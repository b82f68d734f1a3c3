# Images of mixed sizes, a folder for each class. `python3 configs/formats/write_samples.py` makes the data.
seed: 1
data:
  train: {format: image_folder, path: data/samples/shapes, size: 24}
  eval: {split: 0.2}
  normalize: auto
  augment: {flip: true, crop_padding: 2}
model:
  layers:
    - {type: conv2d, name: conv1, out_channels: 16, kernel_size: 3}
    - {type: relu}
    - {type: max_pool2d, kernel_size: 2}
    - {type: conv2d, name: conv2, out_channels: 32, kernel_size: 3}
    - {type: relu}
    - {type: global_avg_pool2d}
    - {type: linear, name: head, out_features: 3}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 2e-2}
schedule: {type: cosine}
train: {batch_size: 16, epochs: 10}
checkpoint: {best: {metric: accuracy}}
