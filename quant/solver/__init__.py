"""The mathematics, as functions of tensors. docs/methods.md gives the notation.

W [m, n] is a weight matrix, Q its quantized form, and H [n, n] the damped second moment of its
inputs. The solver minimizes L = tr((T − Q) H (T − Q)ᵀ), where for GPTQ the target T is W.
"""

from quant.solver.curvature import Curvature, NotFinite, SingularHessian, factor
from quant.solver.grid import Grid, MinMaxGrid, Quantized, Scheme, round_to_nearest, storable
from quant.solver.order import ActOrder, Order
from quant.solver.rounding import Problem, Rounding, Sweep
from quant.solver.solve import Method, relative_error, solve
from quant.solver.statistics import Statistics

__all__ = [
    "ActOrder",
    "Curvature",
    "Grid",
    "Method",
    "MinMaxGrid",
    "NotFinite",
    "Order",
    "Problem",
    "Quantized",
    "Rounding",
    "Scheme",
    "SingularHessian",
    "Statistics",
    "Sweep",
    "factor",
    "relative_error",
    "round_to_nearest",
    "solve",
    "storable",
]
