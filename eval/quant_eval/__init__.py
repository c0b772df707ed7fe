"""Measures of a model's quality, and tables and figures of them. None knows a checkpoint."""
