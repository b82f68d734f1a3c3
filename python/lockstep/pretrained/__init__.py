"""Imports and exports the classifiers of transformers and timm that no family implements."""
