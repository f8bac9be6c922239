"""Changing a model's weights: adapters and their training, and quantization."""
