# A full fine-tune of SmolLM2-135M with its state sharded, for 4 ranks and 512 tokens a step.
extends: smollm2.yaml
data:
  train: {sequence_length: 128}
train: {batch_size: 4, precision: bf16, shard: true}
