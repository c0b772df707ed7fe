"""Measures of a model's quality. They take logits or a model, and know nothing of files."""
