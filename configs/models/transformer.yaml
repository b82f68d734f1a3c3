# A language model written with `layers`, on the bytes of this checkout's C++ sources.
seed: 1
data:
  train: {format: text, path: "core/*/*.cc", sequence_length: 128}
  eval: {split: 0.05}
model:
  layers:
    - {type: embedding, name: tokens, num_embeddings: 256, embedding_dim: 128}
    - {type: position_embedding, name: positions}
    - type: repeat
      name: blocks
      count: 3
      layers:  # Their tensors are blocks.0.attend.q_proj.weight and so on.
        - {type: rms_norm, name: norm1}
        - {type: attention, name: attend, num_heads: 4, is_causal: true, rope_theta: 10000}
        - {type: add, name: attended, inputs: [input, attend]}
        - {type: rms_norm, name: norm2}
        - {type: linear, name: up, out_features: 512}
        - {type: gelu}
        - {type: linear, name: down, out_features: 128}
        - {type: add, inputs: [attended, down]}
    - {type: rms_norm, name: norm}
    - {type: linear, name: head, out_features: 256}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 3e-3}
schedule: {type: cosine, warmup_steps: 30}
train: {batch_size: 16, steps: 600, clip_grad_norm: 1.0}
