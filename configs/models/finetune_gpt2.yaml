# Fine-tunes DistilGPT2 on this checkout's manual.
seed: 1
data:
  train: {format: text, path: "docs/*.md", sequence_length: 128}
  eval: {split: 0.1}
model: {type: gpt2, pretrained: distilbert/distilgpt2}
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 1e-4}
schedule: {type: linear, warmup_steps: 5}
train: {batch_size: 4, epochs: 1, clip_grad_norm: 1.0}
