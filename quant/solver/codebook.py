"""`Codebook` is defined beside the kernels, because packed layers decode without the solver."""

from quant_kernels.codebook import UNIFORM, Codebook

__all__ = ["UNIFORM", "Codebook"]
