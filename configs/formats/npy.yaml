# Points on two spirals, from NumPy arrays. `python3 configs/formats/write_samples.py` makes the data.
seed: 1
data:
  train: {format: npy, inputs: data/samples/points.npy, targets: data/samples/arms.npy}
  eval: {split: 0.2}
  normalize: auto
model:
  layers:
    - {type: linear, name: fc1, out_features: 32}
    - {type: relu}
    - {type: linear, name: fc2, out_features: 32}
    - {type: relu}
    - {type: linear, name: head, out_features: 2}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 2e-2}
schedule: {type: cosine}
train: {batch_size: 64, epochs: 10}
