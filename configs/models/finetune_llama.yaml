# Teaches SmolLM2 the answers in chat.jsonl. First:
#   hf download HuggingFaceTB/SmolLM2-135M-Instruct --include "*.json" --include model.safetensors --local-dir data/smollm2
#   tools/tokens.py chat data/smollm2 configs/models/chat.jsonl -o data/chat
seed: 1
data:
  train: {format: npy, inputs: data/chat-inputs.npy, targets: data/chat-targets.npy}
model:
  type: llama
  pretrained: data/smollm2
  freeze: ["model.embed_tokens.*"]
loss: {type: cross_entropy}
optimizer: {type: adamw, lr: 2e-4}
schedule: {type: linear, warmup_steps: 2}
train: {batch_size: 2, epochs: 5, clip_grad_norm: 1.0}
