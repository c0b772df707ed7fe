"""Helpers that know nothing of quantization: files, devices, logging and process groups."""
