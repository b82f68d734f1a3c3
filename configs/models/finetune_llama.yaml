# Teaches SmolLM2 the answers in chat.jsonl, by training all its weights but the embedding.
# `lockstep init chat` writes a job that trains a LoRA adapter instead.
seed: 1
data:
  train: {format: chat, path: configs/models/chat.jsonl, sequence_length: 128}
model:
  type: llama
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  freeze: ["model.embed_tokens.*"]
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 2e-4}
schedule: {type: linear, warmup_steps: 2}
train: {batch_size: 2, epochs: 5, clip_grad_norm: 1.0}
