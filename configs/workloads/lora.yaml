# LoRA of rank 16 on all of SmolLM2-135M's linear layers, 1,024 tokens a step.
extends: smollm2.yaml
model:
  lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
optimizer: {lr: 2e-4}
