"""Measures of a model's quality, and tables and figures of them. Nothing here reads a checkpoint.

Import the module that you need. Every name in it without an underscore is public.
"""

__all__ = ["diagnosis", "generation", "perplexity", "tasks", "uncertainty"]  # measures
__all__ += ["labels", "page", "plots", "runs"]  # reports
