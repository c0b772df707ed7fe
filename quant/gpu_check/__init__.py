"""`python -m quant.gpu_check`: test and time the GPU path, on generated models."""
