"""The `bench` command: time the kernels, and each decoder that can run a checkpoint."""

import io
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from quant import solver
from quant.config import BenchConfig
from quant.errors import Refusal
from quant.evaluation import native_decoder
from quant.formats import open_model
from quant.model import LazyModel
from quant.utils.checksums import write_output
from quant.utils.console import Fallbacks, progress
from quant.utils.devices import choose_runtime, dtype_name
from quant.utils.files import to_json
from quant_eval.generation import decode, stepper
from quant_eval.plots import plot_benchmarks
from quant_kernels import Backend, benchmark, benchmark_tables

SCHEMA = 1  # of bench.json
_SOLVED_SIDE = 1024  # the most that a CPU solves, several times for each table
_SEARCHING = solver.Method(
    solver.SearchGrid(),
    order=solver.ActOrder(),
    rounding=solver.TrialSweep(),
    refinement=solver.Descent(rounds=4, refit=False),
)


def run_benchmarks(config: BenchConfig) -> dict[str, Any]:
    runtime = choose_runtime(config.device, config.dtype, config.backend, torch.bfloat16)
    names = filter(None, (config.checkpoint, config.reference))
    models = [open_model(name, config.device, config.dtype, config.backend) for name in names]
    if not (models or config.shapes):
        raise Refusal("There is nothing to time. Give shapes=, or a checkpoint=.")
    if any(model.context and 2 * config.tokens > model.context for model in models):
        raise Refusal(f"tokens={config.tokens} must be at most half of the model's context.")
    folder, threads = Path(config.out), torch.get_num_threads()
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(config.threads or threads)
    try:
        settings = config.batches, config.wbits, runtime.backend, runtime.device, config.wbits
        shapes = progress(config.shapes, "Kernels")
        searched = config.wbits if config.shapes else []
        results: dict[str, Any] = {
            "schema": SCHEMA,
            "hardware": benchmark.hardware(runtime.device),
            "backend": runtime.backend.name,
            "backend_detail": runtime.backend.detail,
            "kernels": [row for shape in shapes for row in benchmark.measure(shape, *settings)],
            "search": [
                benchmark.measure_search(b, runtime.backend, runtime.device) for b in searched
            ],
            "tables": [
                _table(name, shape, config.batches, runtime.backend, runtime.device)
                for shape in config.shapes
                for name in config.tables
            ],
            "decoding": _decoding(models, config.tokens) if models else [],
            "plot": str(folder / "bench.png"),
        }
    finally:
        torch.set_num_threads(threads)
    fallbacks = Fallbacks()
    write_output(folder, "bench.json", to_json(results).encode(), fallbacks)
    plot_benchmarks(results).savefig(plot := io.BytesIO(), format="png")
    write_output(folder, "bench.png", plot.getvalue(), fallbacks)
    return results


def _table(
    name: str,
    shape: tuple[int, int],
    batches: Sequence[int],
    backend: Backend,
    device: torch.device,
) -> dict[str, Any]:
    """The kernels' ratios, and those of whole solves: with trials, and with a grid for each row."""
    row = benchmark_tables.measure(name, shape, batches, backend, device)
    codebook, bits, size = benchmark_tables.SETTINGS[name]
    outputs, inputs = (min(side, _SOLVED_SIDE) if device.type == "cpu" else side for side in shape)
    weight = torch.randn(outputs, inputs, device=device) / 50
    statistics = solver.Statistics(inputs, device)
    statistics.add(torch.randn(2 * inputs, inputs, device=device))

    def timer(scheme: solver.Scheme) -> benchmark_tables.Timer:
        work = partial(
            solver.solve, [(weight, scheme)], statistics, _SEARCHING, backend=backend.name
        )
        return benchmark_tables.wall_timer(work, device)

    for label, group_size in {"solve": size, "solve by rows": -1}.items():
        uniform = solver.Scheme(bits, group_size, symmetric=True)
        own = replace(uniform, codebook=codebook)
        row["ratios"][label] = benchmark_tables.ratio(timer(own), timer(uniform))
    return row


def _decoders(model: LazyModel) -> Iterator[tuple[str, Any]]:
    if not native_decoder.obstacle(model):
        yield "lean", native_decoder.NativeModel(model)
        if (rounded := native_decoder.NativeModel(model, 8)).rounded_head:
            yield "lean, head in 8 bits", rounded
    kind = "packed" if model.packed else dtype_name(model.runtime.dtype)
    yield f"transformers, {kind}", model.whole()


@torch.no_grad()
def _decoding(models: Sequence[LazyModel], count: int) -> list[dict[str, Any]]:
    """Each decoder's speeds, and its KL from the first one, on text that the first one samples."""
    decoders = [decoder for model in models for decoder in _decoders(model)]
    start = torch.tensor([[models[0].tokenizer.bos_token_id or 0]])
    text = torch.stack(list(decode(decoders[0][1], start, 2 * count, temperature=1.0)), dim=1)
    rows: list[dict[str, Any]] = []
    first = None
    for name, decoder in progress(decoders, "Decoding"):
        prefill, rest, logits = zip(*(_time(decoder, text, count) for _ in range(3)), strict=True)
        rows.append({"name": name, "prompt_tokens_per_second": count / median(prefill)})
        rows[-1]["tokens_per_second"] = count / median(rest)
        found = logits[0].log_softmax(-1)
        if first is None:
            first = found
        elif found.shape == first.shape:
            rows[-1]["kl"] = float(F.kl_div(found, first, reduction="batchmean", log_target=True))
    return rows


def _time(decoder: Any, text: Tensor, count: int) -> tuple[float, float, Tensor]:
    """The seconds to prefill `count` tokens and to decode the rest, and the rest's logits."""
    step, start = stepper(decoder, text.shape[1]), time.perf_counter()
    step(text[:, :count]).cpu()
    middle = time.perf_counter()
    logits = [step(token).cpu() for token in text[:, count:].split(1, dim=1)]
    return middle - start, time.perf_counter() - middle, torch.cat(logits)
