# The same on shards of uint16 tokens. `python3 configs/formats/write_samples.py` makes the data.
extends: text.yaml
data:
  train: {format: tokens, path: "data/samples/story-train-*.bin", sequence_length: 16}
  eval: {path: data/samples/story-val.bin, max_samples: 100}
