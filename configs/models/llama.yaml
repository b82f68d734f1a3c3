# gpt2.yaml's job with a Llama: rotary positions, a gated MLP, and two query heads to each key head.
extends: gpt2.yaml
model:
  type: llama
  config:
    vocab_size: 256
    hidden_size: 128
    intermediate_size: 352
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 2
    tie_word_embeddings: true
optimizer: {no_decay: ["*norm.weight"]}
