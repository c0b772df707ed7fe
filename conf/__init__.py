"""Hydra configs: one root file per command, and one folder per group."""
