# Regression from a table with a text column. `python3 configs/formats/write_samples.py` makes the data.
seed: 1
data:
  train: {format: csv, path: data/samples/houses.csv, target: price, id: ref, missing: mean}
  eval: {split: 0.2}
  normalize: auto
  normalize_targets: auto  # MAE, RMSE and predictions stay in the file's units.
model:
  layers:
    - {type: linear, name: hidden, out_features: 32}
    - {type: relu}
    - {type: linear, name: head, out_features: 1}
loss: {type: mse}
optimizer: {type: adamw, lr: 1e-2}
schedule: {type: cosine}
train: {batch_size: 64, epochs: 10}
