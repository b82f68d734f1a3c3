# A small GPT-2 that learns the bytes of this checkout's C++ sources. Afterwards:
#   lockstep generate runs/gpt2 --prompt "absl::Status " --top-k 5
seed: 1
data:
  train: {format: text, path: "core/*/*.cc", sequence_length: 128}
  eval: {split: 0.05}
model:
  type: gpt2
  config: {vocab_size: 256, n_positions: 128, n_embd: 128, n_layer: 3, n_head: 4}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 3e-3, weight_decay: 0.1, no_decay: ["*.bias", "*.ln_*"]}
schedule: {type: cosine, warmup_steps: 30}
train: {batch_size: 16, steps: 600, clip_grad_norm: 1.0}
