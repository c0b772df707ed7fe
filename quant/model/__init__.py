"""A model folder, opened lazily: its checks, its tensors, its blocks."""
