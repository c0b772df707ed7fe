"""How a block's activations are rounded while it is solved, and what that needs calibrated."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from quant.blockwise import Activations
from quant.model.block_inputs import Captured
from quant.model.quantizers import Quantizers, hook_cache
from quant.solver.activations import ActivationScheme, Quantizer
from quant.utils.distributed import ProcessGroup

# Static scales belong to float grids, which lose nothing to room above the largest value seen.
CACHE_HEADROOM = 2.0
EXPERT_HEADROOM = 4.0  # an expert may have seen only a few tokens


@dataclass(frozen=True)
class ActivationRounding:
    """Modules go by their names within the block."""

    inputs: dict[str, ActivationScheme] = field(default_factory=dict)  # by matrix
    caches: dict[str, ActivationScheme] = field(default_factory=dict)  # by attention module
    stores_cache_scales: bool = False
    # Filled as the block is solved: the largest magnitudes that static scales must cover. They are
    # [n] for a matrix's inputs, before any factors, and [2] for a cache's keys and values.
    peaks: dict[str, Tensor] = field(default_factory=dict)

    def quantizer(self, name: str, scheme: ActivationScheme, factors: Tensor | None) -> Quantizer:
        """For the inputs of a matrix, which the checkpoint divides by `factors` [n]."""
        if not scheme.is_calibrated:
            return Quantizer(scheme, None, factors)
        if (peaks := self.peaks.get(name)) is None:  # an expert that got no token is like the rest
            kind = name.rpartition(".")[2]
            alike = (float(each.max()) for key, each in self.peaks.items() if key.endswith(kind))
            return Quantizer(scheme, scheme.static_scale(max(alike, default=0)), factors)
        peaks = peaks if factors is None else peaks / factors.cpu()
        return Quantizer(scheme, scheme.static_scale(float(peaks.max())), factors)

    def input_quantizer(self, name: str, factors: Tensor | None) -> Quantizer | None:
        scheme = self.inputs.get(name)
        return self.quantizer(name, scheme, factors) if scheme else None

    def cache_quantizers(self) -> dict[str, tuple[Quantizer, Quantizer]]:
        found = {}
        for name, scheme in self.caches.items():
            peaks = self.peaks[name].tolist() if self.stores_cache_scales else (0, 0)
            keys, values = (Quantizer(scheme, scheme.static_scale(peak)) for peak in peaks)
            found[name] = keys, values
        return found

    def round_caches(self, module: nn.Module) -> None:
        """From now on, in a loaded block."""
        Quantizers(caches=self.cache_quantizers()).attach(module, "")

    def calibrate_caches(
        self, module: nn.Module, index: int, activations: Activations, group: ProcessGroup
    ) -> None:
        """Find the caches' `peaks`, by passes that end once the last one has its values."""
        if not (self.stores_cache_scales and self.caches):
            return
        peaks = torch.zeros(len(self.caches), 2, device=activations.hidden.device)
        seen: set[tuple[int, int]] = set()

        def note(place: tuple[int, int], x: Tensor) -> Tensor:
            peaks[place].clamp_(min=x.abs().max())
            seen.add(place)
            if len(seen) == peaks.numel():
                raise Captured
            return x

        with ExitStack() as hooks:
            for row, name in enumerate(self.caches):
                notes = partial(note, (row, 0)), partial(note, (row, 1))
                hooks.enter_context(hook_cache(module.get_submodule(name), *notes))
            for batch in range(len(activations)):
                seen.clear()
                with suppress(Captured):
                    activations.call(batch, index).run(module, activations.hidden[batch].clone())
        group.all_reduce(peaks, maximum=True)
        self.peaks.update(zip(self.caches, CACHE_HEADROOM * peaks.cpu(), strict=True))

    def stored(
        self, prefix: str, inputs: Mapping[str, tuple[ActivationScheme, Tensor | None]]
    ) -> Quantizers:
        """What the checkpoint holds, by full name, given each matrix's scheme and factors."""
        scales = {name: self.quantizer(name, *each).static_scale for name, each in inputs.items()}
        caches = self.cache_quantizers() if self.stores_cache_scales else {}
        return Quantizers(
            {f"{prefix}.{name}": Quantizer(inputs[name][0], scales[name]) for name in inputs},
            {f"{prefix}.{name}": pair for name, pair in caches.items()},
        )
