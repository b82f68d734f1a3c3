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

# The average follows PyTorch's own, with batch norm's statistics.
recipe:
  inputs: {shape: [9]}
  targets: {shape: [], below: 4, ignored: 0.1}
  job:
    model:
      layers:
        - {type: linear, name: stem, out_features: 12, bias: false}
        - {type: batch_norm1d, name: norm}
        - {type: tanh}
        - {type: linear, name: head, out_features: 4}
    loss: {type: cross_entropy, weight: [0.2, 3, 0, 1], label_smoothing: 0.1}
    optimizer:
      groups:
        - {match: ["stem.*"], lr: 3.0e-4}
        - {match: ["norm.weight", "head.*"], lr: 0.02, weight_decay: 0.5}
    schedule: {type: cosine, warmup_ratio: 0.11, min_lr: 1.0e-4}
    train: {batch_size: 32, clip_grad_norm: 0.5, ema_decay: 0.9, ema_warmup: false}

pixels:
  inputs: {shape: [2, 6, 7]}
  targets: {shape: [6, 7], below: 5, ignored: 0.2}
  job:
    model:
      layers:
        - {type: conv2d, out_channels: 8, kernel_size: 3, padding: 1}
        - {type: gelu}
        - {type: conv2d, out_channels: 5, kernel_size: 1}
    loss: {type: cross_entropy, weight: balanced}
    train: {batch_size: 16, micro_batch_size: 3, ema_decay: 0.999}

square:
  inputs: {shape: [6]}
  targets: {shape: [4, 4], below: 4}
  job:
    model:
      layers:
        - {type: linear, out_features: 64}
        - {type: reshape, shape: [4, 4, 4]}
    loss: {type: cross_entropy, class_axis: 1}
    train: {batch_size: 16}

labels:
  inputs: {shape: [7]}
  targets: {shape: [3], below: 2}
  job:
    model: &small
      layers:
        - {type: linear, out_features: 16}
        - {type: tanh}
        - {type: linear, out_features: 3}
    loss: {type: bce_with_logits, pos_weight: [0.5, 1, 6]}
    train: {batch_size: 32}

# The batches are odd, so that no signs cancel to a gradient whose rounding Adam would magnify.
l1:
  inputs: {shape: [7]}
  targets: {shape: [3]}
  job: {model: *small, loss: {type: l1}, train: {batch_size: 49}}

huber:
  inputs: {shape: [7]}
  targets: {shape: [3]}
  job: {model: *small, loss: {type: huber, delta: 0.7}, train: {batch_size: 32}}

own_loss:
  inputs: {shape: [7]}
  job:
    model:
      layers:
        - {type: linear, name: score, out_features: 1}
        - {type: mul, inputs: [score, score]}
    loss: {type: model}
    train: {batch_size: 32}
