"""One layer at a time, for experiments: its inputs from a model, and its quantization."""
