# Jobs for parity.py, beside the workloads, that between them use every layer but dropout, every
# loss and every schedule. Their data is random: 150 samples, so each epoch ends in a short batch.
images:
  inputs: {shape: [3, 13, 11]}
  targets: {shape: [], below: 7}
  job:
    data:
      normalize: {mean: [0.1, -0.2, 0.3], std: [1.0, 2.0, 0.5]}
    model:
      layers:
        - {type: conv2d, name: stem, out_channels: 6, kernel_size: [3, 4], padding: same}
        - {type: silu, name: a}
        - {type: conv2d, name: b, out_channels: 6, kernel_size: 3, padding: 2, dilation: 2, groups: 3}
        - {type: add, name: sum, inputs: [a, b]}
        - {type: concat, inputs: [sum, input]}
        - {type: max_pool2d, kernel_size: 3, stride: 2, padding: 1, ceil_mode: true}
        - {type: conv2d, out_channels: 17, kernel_size: 2, bias: false}
        - {type: gelu}
        - {type: avg_pool2d, name: pooled, kernel_size: 3, stride: 2, padding: 1, ceil_mode: true}
        - {type: global_avg_pool2d, name: mean}
        - {type: permute, inputs: [pooled], dims: [0, 3, 1, 2]}
        - {type: flatten, name: flat}
        - {type: concat, inputs: [mean, flat]}
        - {type: linear, out_features: 7}
    loss: {type: cross_entropy, label_smoothing: 0.1}
    schedule: {type: cosine, warmup_steps: 3, min_lr: 1.0e-4}
    train: {batch_size: 37, micro_batch_size: 8, clip_grad_norm: 0.5}

tokens:
  inputs: {shape: [5], below: 23}
  targets: {shape: [5], below: 23, ignored: 0.4}
  job:
    model:
      layers:
        - {type: embedding, num_embeddings: 23, embedding_dim: 19, padding_idx: 2}
        - {type: layer_norm, name: norm}
        - {type: linear, out_features: 19}
        - {type: sigmoid, name: gate}
        - {type: gelu, name: value, inputs: [norm], approximate: tanh}
        - {type: mul, inputs: [gate, value]}
        - {type: linear, out_features: 23}
    loss: {type: cross_entropy}
    schedule: {type: linear, warmup_steps: 2}
    train: {batch_size: 16}

regression:
  inputs: {shape: [12]}
  targets: {shape: []}
  job:
    model:
      freeze: ["first.*", "frozen_norm.*"]
      layers:
        - {type: linear, name: first, out_features: 18}
        - {type: linear, out_features: 18}
        - {type: batch_norm1d, name: frozen_norm}
        - {type: tanh}
        - {type: reshape, shape: [3, -1]}
        - {type: layer_norm, normalized_shape: [3, 6], bias: false}
        - {type: flatten}
        - {type: linear, out_features: 1}
    loss: {type: mse}
    schedule: {type: step, step_size: 6, gamma: 0.5}
    train: {batch_size: 32}

batch_norm:
  ranks: [1, 2, 3, 8]
  inputs: {shape: [2, 6, 5]}
  targets: {shape: [3], below: 2}
  job:
    model:
      layers:
        - {type: conv2d, out_channels: 5, kernel_size: 3, bias: false}
        - {type: batch_norm2d, momentum: 0.3}
        - {type: relu}
        - {type: flatten, start_dim: 2}
        - {type: batch_norm1d, affine: false}
        - {type: flatten}
        - {type: linear, out_features: 9, bias: false}
        - {type: batch_norm1d}
        - {type: linear, out_features: 3}
    loss: {type: bce_with_logits}
    train: {batch_size: 32}

# On 8 ranks, the shares are of two samples, and each epoch's last batch leaves two ranks with none.
small_shares:
  ranks: [1, 2, 3, 8]
  inputs: {shape: [20]}
  targets: {shape: [], below: 10}
  job:
    model:
      layers:
        - {type: linear, out_features: 32, bias: false}
        - {type: batch_norm1d}
        - {type: relu}
        - {type: linear, out_features: 32, bias: false}
        - {type: batch_norm1d}
        - {type: relu}
        - {type: linear, out_features: 10}
    loss: {type: cross_entropy}
    train: {batch_size: 16}
