"""Running a model one block at a time, forwards and backwards, whatever its architecture."""
