"""The phases of a run, and the code that only they use."""
