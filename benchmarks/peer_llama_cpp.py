"""Our GGUF files and our decoder, beside llama.cpp's.

    python benchmarks/peer_llama_cpp.py quality SCRATCH MODEL TYPE... [--head8] [--sort] [--bpw]
    python benchmarks/peer_llama_cpp.py speed SCRATCH MODEL CHECKPOINT... [--threads 1]

`quality` needs llama.cpp's programs on the path. `speed` also needs llama-cpp-python, which builds
llama.cpp with this machine's vector instructions.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

PROMPT, TOKENS, LENGTH = "The history of the city begins in the year " * 14, 128, 512


def tool(name: str, *arguments: object) -> str:
    done = subprocess.run([f"llama-{name}", *map(str, arguments)], capture_output=True, check=True)
    return (done.stdout + done.stderr).decode(errors="replace")


def float_gguf(model: str, scratch: Path) -> Path:
    """The model as it is, from our own writer: llama.cpp's packages have no converter."""
    from quant.formats import open_model
    from quant.formats.base import Contents
    from quant.formats.gguf import Gguf

    if not (folder := scratch / "float").exists():
        source, target = open_model(model), Gguf("gguf_q8_0")
        names = source.weights.expected.keys() - source.weights.aliases
        floats = {name: tensor.float() for name, tensor in source.weights.read(names).items()}
        scheme = target.scheme(8, 32, True)
        target.write(folder, Contents(source, scheme, {}, lambda: [dict(floats)], False, {}, 2**40))
    return folder / "model.gguf"


def quality(args: argparse.Namespace) -> None:
    """Our calibration and their importance matrix have the same C4 tokens. WikiText-2 scores."""
    import torch

    import quant
    from quant.cli.overrides import compose
    from quant.config import RunConfig
    from quant.data.calibration import load_calibration
    from quant.data.evaluation import load_test_sets
    from quant.formats import open_model
    from quant.formats.gguf.mixes import MIXES
    from quant.utils.console import Fallbacks

    scratch, source = args.scratch, open_model(args.model)
    floats, threads = float_gguf(args.model, scratch), torch.get_num_threads()
    settings = {"dataset": "c4", "nsamples": args.nsamples, "seqlen": LENGTH}
    scored = {
        "eval.datasets": ["wikitext2"],
        "eval.windows": args.chunks + 1,
        "eval.seqlen": LENGTH,
    }
    config = compose("run", RunConfig, settings | scored)
    [test] = load_test_sets(config.eval, source, Fallbacks()).values()
    calibration = load_calibration(config, source, source.hidden_size, Fallbacks())
    for name, windows in {"test": test.windows, "calibration": calibration.windows}.items():
        (scratch / f"{name}.txt").write_bytes(source.tokenizer.decode(windows.flatten()).encode())
    common = "-c", LENGTH, "-b", LENGTH, "-t", threads, "--no-escape"
    scoring = *common, "-f", scratch / "test.txt", "--chunks", args.chunks
    scoring += "--kl-divergence-base", scratch / "logits"
    if not (importance := scratch / "importance.gguf").exists():
        tool("perplexity", "-m", floats, *scoring)
        text = "-f", scratch / "calibration.txt", "--parse-special", "--no-ppl"
        tool("imatrix", "-m", floats, *text, "-o", importance, *common)

    def score(kind: str, name: str, file: Path) -> None:
        log = tool("perplexity", "-m", file, *scoring, "--kl-divergence")
        keys = r"PPL\(Q\)", r"PPL\(base\)", "KLD"
        found = (re.search(rf"Mean\s+{key}\s*:\s*(\S+)", log)[1] for key in keys)
        figures = "{:,} bytes: perplexity {}, float {}, KL {}".format(file.stat().st_size, *found)
        print(kind, name, figures, flush=True)

    def ours(kind: str, name: str, **more: Any) -> dict[str, Any]:
        head = {"embedding_bits" if source.is_tied else "head_bits": 8} if args.head8 else {}
        if args.sort:
            more["method.rotation._target_"], name = "quant.solver.SortedChannels", f"{name} sorted"
        more |= settings | head | {"target": f"gguf_{kind}", "eval": "none"}
        run = quant.quantize(args.model, out=scratch / f"{kind}-{name}".replace(" ", "-"), **more)
        score(kind, name, Path(run["checkpoint"], "model.gguf"))
        return run

    for kind in args.rest:
        flags = [] if kind in MIXES else ["--pure"]
        if args.head8 or kind not in MIXES:
            is_8_bit = args.head8 or source.hidden_size % 256 or kind == "q8_0"
            option = "--token-embedding-type" if source.is_tied else "--output-tensor-type"
            flags += [option, "q8_0" if is_8_bit else "q6_k"]
        file = scratch / "theirs.gguf"
        tool("quantize", *flags, "--imatrix", importance, floats, file, kind, threads)
        score(kind, "llama-quantize", file)
        run = ours(kind, "quant")
        if args.bpw:
            ours(kind, "quant with bpw", bpw=run["bits_per_weight"])


def llama_speed(file: Path, threads: int) -> dict[str, Any]:
    import llama_cpp
    import numpy as np

    model = llama_cpp.Llama(
        str(file), n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    prompt, times = model.tokenize(PROMPT.encode()), [time.perf_counter()]
    tokens = prompt
    for _ in range(TOKENS):
        model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        tokens = [int(np.ctypeslib.as_array(logits, [model.n_vocab()]).argmax())]
        times.append(time.perf_counter())
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {
        "tokens_per_second": (TOKENS - 1) / (times[-1] - times[1]),
        "prompt_tokens_per_second": len(prompt) / (times[1] - times[0]),
        "peak_memory_bytes": 1024 * int(peak),
        "backend_detail": llama_cpp.llama_print_system_info().decode(),
    }


def speed(args: argparse.Namespace) -> None:
    """Each contender runs in a fresh process, three times and in turn."""
    tool(
        "quantize", float_gguf(args.model, args.scratch), file := args.scratch / "q4_0.gguf", "q4_0"
    )
    settings = f"prompt={PROMPT}", f"max_new_tokens={TOKENS}", "json=true"
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads)}
    runs: dict[str, list[Any]] = {name: [] for name in ("llama.cpp Q4_0", *args.rest)}
    for _ in range(3):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            runs["llama.cpp Q4_0"].append(process.submit(llama_speed, file, args.threads).result())
        for name in args.rest:
            command = [sys.executable, "-m", "quant.generate", f"checkpoint={name}", *settings]
            runs[name].append(json.loads(subprocess.check_output(command, env=environment)))
    keys = "tokens_per_second", "prompt_tokens_per_second", "peak_memory_bytes"
    for name, own in runs.items():
        rate, prompt, peak = (statistics.median(run[key] for run in own) for key in keys)
        print(
            f"{name}: {rate:.0f} tokens/s, prompt {prompt:.0f}, {peak / 2**20:.0f} MiB; "
            f"{own[0]['backend_detail']}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "speed"])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("model")
    parser.add_argument("rest", nargs="+")
    parser.add_argument("--chunks", type=int, default=32, help=f"of {LENGTH} tokens, to score")
    parser.add_argument("--nsamples", type=int, default=32, help="the same, to calibrate on")
    parser.add_argument("--head8", action="store_true", help="an 8-bit LM head on both sides")
    parser.add_argument("--sort", action="store_true", help="ours with its channels sorted")
    parser.add_argument("--bpw", action="store_true", help="also our own mix of the same size")
    parser.add_argument("--threads", type=int, default=1, help="for `speed`")
    args = parser.parse_args()
    (quality if args.what == "quality" else speed)(args)


if __name__ == "__main__":
    main()
