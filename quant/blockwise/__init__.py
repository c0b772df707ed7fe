"""Running a model one block at a time, forwards and backwards, whatever its architecture."""

from quant.blockwise.activations import BatchStore, Rows
from quant.blockwise.backward import (
    OUTPUT,
    InputsAndGradient,
    Tape,
    check_gradients,
    fisher_gradients,
)
from quant.blockwise.capture import InputCapture
from quant.blockwise.replay import LOGITS_AT_ONCE, Activations, ModelEnds
from quant.blockwise.structure import BlockStructure, Fold, Stage
