"""Measuring a saved model: perplexity, generation, tasks, speed and reports."""
