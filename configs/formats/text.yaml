# Predicts each byte of a text from the one before. `python3 configs/formats/write_samples.py` makes the data.
seed: 1
data:
  train: {format: text, path: data/samples/story.txt, sequence_length: 64}
  eval: {split: 0.1}
model:
  layers:
    - {type: embedding, name: embed, num_embeddings: 256, embedding_dim: 32}
    - {type: linear, name: head, out_features: 256}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 2e-2}
train: {batch_size: 16, epochs: 2}
