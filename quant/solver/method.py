"""A method is a choice of parts. conf/method/ holds those that ship."""

from dataclasses import dataclass

from quant.solver.augmentation import OwnText
from quant.solver.gain import Gain
from quant.solver.grid import CandidateGrid, Grid, Scheme
from quant.solver.guidance import EndLoss
from quant.solver.order import Order, TileOrder
from quant.solver.problem import ProblemPart
from quant.solver.refinement import Refinement
from quant.solver.rotation import Rotation, SortedChannels
from quant.solver.rounding import Rounding
from quant.solver.scaling import Scaling, ScalingSearch
from quant.solver.shrinkage import Shrinkage
from quant.solver.target import Target
from quant.solver.transform import Transform
from quant.solver.trellis import ViterbiSweep
from quant.solver.tuning import BlockTuning, Distillation
from quant.solver.weighting import Weighting


def is_built_in(part: object) -> bool:
    """Whether a part is absent, or of one of this package's own classes and no subclass."""
    return part is None or type(part).__module__.startswith("quant.solver.")


def _own_declaration(part: object, name: str) -> bool:
    """What the part's own class declares, or else the default: a subclass may behave otherwise."""
    return bool(getattr(part if name in vars(type(part)) else ProblemPart, name))


@dataclass(frozen=True)
class Method:
    """The solver's parts and settings. A part that is None is switched off.

    A part needs only its protocol's main method. Whatever else it may declare is read here and
    nowhere else, with the protocol's default where it is absent. `needs_hessian` and
    `supports_codebooks` are promises about a class's code, so a subclass does not inherit them.
    """

    grid: Grid
    weighting: Weighting | None = None
    scaling: Scaling | ScalingSearch | None = None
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
    transform: Transform | None = None  # for a trellis, whose format brings it
    rotation: Rotation | SortedChannels | None = None  # folded in before any other part runs

    @property
    def follows_float_model(self) -> bool:
        """Whether the float model's activations are needed beside the quantized one's."""
        return bool(self.target or self.tuning or self.distillation)

    @property
    def factors_in_place(self) -> bool:
        """Whether nothing needs H once it is factored. An outside target is called after that."""
        parts = (part for part in (self.rounding, self.refinement, self.gain) if part is not None)
        is_needed = any(_own_declaration(part, "needs_hessian") for part in parts)
        return is_built_in(self.target) and not is_needed

    @property
    def is_built_in(self) -> bool:
        """Whether all the parts that solve a matrix are ours, and so take a batch of experts."""
        parts = self.grid, self.shrinkage, self.target, self.rounding, self.refinement, self.gain
        return all(map(is_built_in, parts))

    @property
    def follows_residual(self) -> bool:
        """Whether a layer that adds to the residual stream aims at the float model's stream."""
        return bool(getattr(self.target, "residual", False))

    @property
    def order_copies_hessian(self) -> bool:
        return bool(getattr(self.order, "copies", Order.copies))

    @property
    def scales_inputs(self) -> bool:
        """Whether the scaling applies. A trellis has scales of its own for the inputs."""
        return bool(self.scaling and self.rounding and not self.transform)

    @property
    def searches_scaling(self) -> bool:
        """Whether the scaling reads the statistics, which must then have the inputs' magnitudes."""
        return isinstance(self.scaling, ScalingSearch)

    @property
    def searches_grids(self) -> bool:
        return isinstance(self.grid, CandidateGrid)

    @property
    def grid_candidates(self) -> int:
        """About how many grids are tried for each group: twice the `steps` of a search."""
        return 2 * getattr(self.grid, "steps", 32) if self.searches_grids else 0

    @property
    def refinement_rounds(self) -> int:
        return getattr(self.refinement, "rounds", 1) if self.refinement else 0

    @property
    def refits_scales(self) -> bool:
        return bool(getattr(self.refinement, "refit", False))

    def takes_whole_groups(self, length: int) -> bool:
        """Whether the rounding tries the grid's candidates on whole groups of `length` inputs."""
        asks = getattr(self.rounding, "takes_whole_groups", None)
        return bool(asks and asks(self.grid, length))

    def obstacle(self, scheme: Scheme) -> str | None:
        """Why the method cannot quantize to `scheme`, or None if it can."""
        if scheme.codebook.tile > 1:
            return self._trellis_obstacle() if self.rounding else None
        if self.transform or isinstance(self.rounding, ViterbiSweep):
            return "A transform and ViterbiSweep are for trellis codes. Use target=trellis."
        slots = () if scheme.codebook.is_uniform else ("grid", "rounding", "refinement", "gain")
        for slot in slots:
            part = getattr(self, slot)
            if part is not None and not _own_declaration(part, "supports_codebooks"):
                return (
                    f"method.{slot} ({type(part).__name__}) may assume evenly spaced levels, and "
                    "this format has a codebook. Choose another part, or set "
                    "`supports_codebooks = True` in its class if it follows `scheme.codebook`."
                )
        return None

    def _trellis_obstacle(self) -> str | None:
        def follows_codebook(part: object) -> bool:
            return part is None or _own_declaration(part, "supports_codebooks")

        rounds_tiles = isinstance(self.rounding, ViterbiSweep) or not is_built_in(self.rounding)
        suits = {
            "transform": self.transform is not None,
            "order": self.order is None or isinstance(self.order, TileOrder),
            "rounding": rounds_tiles and follows_codebook(self.rounding),
            "refinement": self.refinement is None,
            "gain": follows_codebook(self.gain),
            "guidance": self.guidance is None or isinstance(self.guidance, EndLoss),
        }
        if slot := next((slot for slot in suits if not suits[slot]), None):
            return (
                f"This {slot} ({type(getattr(self, slot)).__name__}) does not suit a trellis, "
                "which codes 16 × 16 weights together. Leave it at its default; docs/methods.md "
                "says what a part of your own must do."
            )
        return None
