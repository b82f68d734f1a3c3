# Fine-tunes DistilGPT2 on this checkout's manual. First:
#   hf download distilbert/distilgpt2 --include "*.json" --include model.safetensors --local-dir data/distilgpt2
#   tools/tokens.py text data/distilgpt2 docs/*.md -o data/manual.bin
seed: 1
data:
  train: {format: tokens, path: data/manual.bin, sequence_length: 128}
  eval: {split: 0.1}
model: {type: gpt2, pretrained: data/distilgpt2}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 1e-4}
schedule: {type: linear, warmup_steps: 5}
train: {batch_size: 4, epochs: 1, clip_grad_norm: 1.0}
