"""A method is a choice of parts. conf/method/ holds those that ship."""

from dataclasses import dataclass

from quant.solver.augmentation import OwnText
from quant.solver.gain import Gain
from quant.solver.grid import Grid
from quant.solver.guidance import EndLoss
from quant.solver.order import Order
from quant.solver.refinement import Refinement
from quant.solver.rounding import Rounding
from quant.solver.scaling import Scaling
from quant.solver.shrinkage import Shrinkage
from quant.solver.target import Target
from quant.solver.tuning import BlockTuning, Distillation
from quant.solver.weighting import Weighting


def is_built_in(part: object) -> bool:
    """Whether a part is absent, or of one of this package's own classes and no subclass."""
    return part is None or type(part).__module__.startswith("quant.solver.")


@dataclass(frozen=True)
class Method:
    """The solver's parts and knobs. A part that is None is switched off."""

    grid: Grid
    weighting: Weighting | None = None
    scaling: Scaling | None = None
    shrinkage: Shrinkage | None = None
    order: Order | None = None  # None: first column to last
    target: Target | None = None  # None: T = W
    rounding: Rounding | None = None  # None: `Nearest` on the grid alone, with no other part
    refinement: Refinement | None = None
    gain: Gain | None = None
    augmentation: OwnText | None = None
    guidance: EndLoss | None = None
    tuning: BlockTuning | None = None
    distillation: Distillation | None = None
    damp: float = 0.01
    static_groups: bool = True
    true_sequential: bool = True

    @property
    def follows_float_model(self) -> bool:
        """Whether the float model's activations are needed beside the quantized one's."""
        return bool(self.target or self.tuning or self.distillation)

    @property
    def factors_in_place(self) -> bool:
        """Whether nothing needs H once it is factored. Our parts do not; others may."""
        return all(map(is_built_in, (self.target, self.rounding, self.refinement, self.gain)))

    @property
    def is_built_in(self) -> bool:
        """Whether all the parts that solve a matrix are ours."""
        return self.factors_in_place and all(map(is_built_in, (self.grid, self.shrinkage)))

    @property
    def follows_residual(self) -> bool:
        """Whether a layer that adds to the residual stream aims at the float model's stream."""
        return bool(getattr(self.target, "residual", False))

    @property
    def order_copies_hessian(self) -> bool:
        return bool(getattr(self.order, "copies", False))

    @property
    def searches_grids(self) -> bool:
        return hasattr(self.grid, "candidates")
