"""Test and time the GPU path, on generated models and with no network.

Each part runs in a process of its own, so that a fault or a hang in one does not stop the others.
"""

import argparse
import importlib
import json
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from quant.gpu_check.cases import Cases, Record
from quant.utils.keeping import keep_aside
from quant_kernels.precision import float32_products

PARTS = {  # each part's module in this package, and its share of the time
    "kernels": ("solving", 15),
    "solver": ("solving", 8),
    "small": ("runs", 5),
    "blocks": ("runs", 9),
    "moe": ("runs", 4),
    "decoding": ("runs", 7),
    "trellis": ("solving", 8),
}


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m quant.gpu_check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    add("--out", type=Path, default=Path("gpu_check.json"), help="where the figures go")
    add("--seconds", type=float, default=465, help="parts are stopped to keep within this time")
    add("--worker", type=Path, help=argparse.SUPPRESS)  # a scratch folder: do one part in it
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]}. Choose from {', '.join(PARTS)}.")
    if not options.seconds > 0:
        parser.error("--seconds must be above 0.")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    if not torch.cuda.is_available():
        print(
            f"error: torch {torch.__version__} sees no GPU. Run this where `nvidia-smi` shows one, "
            "with a CUDA build of torch that its driver supports.",
            file=sys.stderr,
        )
        return 1
    if options.worker:
        _work(options.parts[0], options.worker)
        return 0
    try:
        return _supervise(list(dict.fromkeys(options.parts or PARTS)), options.out, options.seconds)
    except OSError as error:
        print(f"error: {error}. Fix that, or choose another --out or TMPDIR.", file=sys.stderr)
        return 1


def _supervise(parts: list[str], out: Path, seconds: float) -> int:
    start = time.perf_counter()
    report: Record = {"environment": _environment(), "parts": {}, "seconds": {}, "failed": []}
    if out.is_file():
        kept = keep_aside(out)
        print(f"note: {out} was there already, and is kept as {kept.name}.", file=sys.stderr)
    _write(out, report)
    for number, part in enumerate(parts):
        begun = time.perf_counter()
        # A part may run over, but leaves the later ones most of their shares.
        own, *later = (PARTS[name][1] for name in parts[number:])
        limit = (seconds - (begun - start)) * (1 - 0.7 * sum(later) / (own + sum(later)))
        records = report["parts"][part] = _run_in_subprocess(part, limit)
        report["seconds"][part] = time.perf_counter() - begun
        report["failed"] += [f"{part}: {name}" for name in records if _has_failed(records[name])]
        _write(out, report)
    for name in report["failed"]:
        print(f"FAILED {name}")
    print(f"{len(report['failed'])} failed, in {time.perf_counter() - start:.0f} s. See {out}.")
    return int(bool(report["failed"]))


def _run_in_subprocess(part: str, limit: float) -> Record:
    """A part's records by name, as far as its process got."""
    with tempfile.TemporaryDirectory(prefix="quant-gpu-check-") as scratch:
        command = [sys.executable, "-m", "quant.gpu_check", part, "--worker", scratch]
        try:
            code = subprocess.run(command, timeout=max(limit, 1), check=False).returncode
            error = f"Its process ended with code {code}." if code else None
        except subprocess.TimeoutExpired:
            error = f"It was stopped after {limit:.0f} s. Run it alone, or raise --seconds."
        file = Path(scratch, "records.json")
        records = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    return records | ({"the rest": {"error": error}} if error else {})


def _work(part: str, scratch: Path) -> None:
    module = importlib.import_module(f"quant.gpu_check.{PARTS[part][0]}")
    cases: Cases = getattr(module, part)(torch.device("cuda", torch.cuda.current_device()), scratch)
    records = {}
    with torch.no_grad(), float32_products():
        for name, work in cases:
            try:
                with redirect_stdout(sys.stderr):
                    records[name] = work()
            except Exception:  # noqa: BLE001 - finding whatever goes wrong is the purpose
                records[name] = {"error": traceback.format_exc()}
                traceback.print_exc()
            _write(scratch / "records.json", records)
            figures = [f"{k} {v:.4g}" for k, v in records[name].items() if type(v) in (int, float)]
            verdict = "FAILED" if _has_failed(records[name]) else "ok"
            print(f"{verdict:6} {part}: {name}: {', '.join(figures)}", flush=True)


def _has_failed(record: Record) -> bool:
    return "error" in record or not record.get("passed", True)


def _environment() -> Record:
    found: Record = {
        "gpu": torch.cuda.get_device_name(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
    }
    for name in ("triton", "transformers"):
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = None
    return found


def _write(path: Path, value: Record) -> None:
    """Write atomically, with null for a NaN. `quant.utils.files` needs more than torch."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.partial")
    aside.write_text(json.dumps(finite, indent=2) + "\n", encoding="utf-8")
    aside.replace(path)
