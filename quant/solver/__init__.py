"""The GPTQ solver and its parts, as functions of tensors. docs/methods.md gives the notation.

W [m, n] is a weight matrix, Q its quantized form, and H [n, n] the damped Hessian of its layer.
The solver minimizes L = tr((T − Q) H (T − Q)ᵀ), where for GPTQ the target T is W.

GPTQ itself is statistics.py, curvature.py and rounding.py, on the grids of grid.py. solve.py runs
them in turn, and each of the other parts that a method may add has a file of its own.
"""

from quant.solver.activations import ActivationScheme
from quant.solver.allocation import allocate
from quant.solver.augmentation import OwnText
from quant.solver.baselines import AwqScaling, ClippedNearest, HalfQuadraticGrid, SmoothScaling
from quant.solver.batch import solve_batch
from quant.solver.curvature import Curvature, NotFinite, SingularHessian, factor
from quant.solver.gain import Gain, Unbiased
from quant.solver.grid import CandidateGrid, Grid, MinMaxGrid, Quantized, Scheme
from quant.solver.guidance import EndLoss
from quant.solver.method import Method
from quant.solver.nearest import Nearest, nearest, round_to_nearest
from quant.solver.order import ActOrder, MinPivot, Order, TileOrder
from quant.solver.problem import Problem
from quant.solver.refinement import Descent, Refinement
from quant.solver.rotation import HadamardRotation, Rotation, SortedChannels
from quant.solver.rounding import Rounding, Sweep, TrialSweep
from quant.solver.scaling import BalancedScaling, Scaling, ScalingSearch
from quant.solver.search import SearchGrid
from quant.solver.shrinkage import SamplingNoise, Shrinkage
from quant.solver.solution import Solution
from quant.solver.solve import solve
from quant.solver.statistics import Statistics
from quant.solver.storage import Storage, storable
from quant.solver.target import CorrectedTarget, Target
from quant.solver.transform import RandomHadamard, Transform
from quant.solver.trellis import Trellis, ViterbiSweep
from quant.solver.tuning import BlockTuning, Distillation
from quant.solver.weighting import TokenWeighting, Weighting
from quant_kernels import Codebook

__all__ = [
    "ActOrder",
    "ActivationScheme",
    "AwqScaling",
    "BalancedScaling",
    "BlockTuning",
    "CandidateGrid",
    "ClippedNearest",
    "Codebook",
    "CorrectedTarget",
    "Curvature",
    "Descent",
    "Distillation",
    "EndLoss",
    "Gain",
    "Grid",
    "HadamardRotation",
    "HalfQuadraticGrid",
    "Method",
    "MinMaxGrid",
    "MinPivot",
    "Nearest",
    "NotFinite",
    "Order",
    "OwnText",
    "Problem",
    "Quantized",
    "RandomHadamard",
    "Refinement",
    "Rotation",
    "Rounding",
    "SamplingNoise",
    "Scaling",
    "ScalingSearch",
    "Scheme",
    "SearchGrid",
    "Shrinkage",
    "SingularHessian",
    "SmoothScaling",
    "Solution",
    "SortedChannels",
    "Statistics",
    "Storage",
    "Sweep",
    "Target",
    "TileOrder",
    "TokenWeighting",
    "Transform",
    "Trellis",
    "TrialSweep",
    "Unbiased",
    "ViterbiSweep",
    "Weighting",
    "allocate",
    "factor",
    "nearest",
    "round_to_nearest",
    "solve",
    "solve_batch",
    "storable",
]
