# Writes the wheel, for `./dev package`. pip takes the same library from pyproject.toml.
channels: [conda-forge]
dependencies:
  - hatchling=1
  - python=3.13
