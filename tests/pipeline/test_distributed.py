"""Two real processes on gloo. Each launch pays for imports, so one launch makes several runs."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import naive
import quant
import tiny
from quant import Refusal, solver
from quant.pipeline.journal import Journal
from quant.utils import distributed

COMMON = {"groupsize": 32, "device": "cpu", "eval": "none", "eval.datasets": ["test.npy"]}
RUNS = {
    "gptq": {"model": "llama", "method": "gptq", "wbits": 3},
    "plus": {"model": "mixtral", "method": "plus", "wbits": 3, "head_bits": 4},
    "distilled": {"model": "llama", "method": "distilled", "bpw": 3.7},
    "nvfp4": {"model": "llama", "target": "nvfp4", "groupsize": "auto", "kv_bits": "fp8"},
    "trellis": {"model": "llama", "target": "trellis", "groupsize": "auto", "method": "tuned"}
    | {"wbits": 3, "method.augmentation": None},
}


def as_one_of_two():
    """What each process runs. It notes what it saw, in a folder of its own."""
    seen = {"tokens": [], "rows": [], "refusals": []}
    add, sweep, write = solver.Statistics.add, solver.Sweep.round, Journal.write

    def interrupted(journal, index, *rest):
        if index == 1:
            raise distributed.SharedRefusal("interrupted")
        write(journal, index, *rest)

    def attempt(**settings):
        try:
            return quant.quantize(**{"calibration": "windows.npy"} | COMMON | settings)
        except Refusal as refusal:
            seen["refusals"].append(str(refusal))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            solver.Statistics,
            "add",
            lambda s, y, *a: seen["tokens"].append(len(y)) or add(s, y, *a),
        )
        patch.setattr(
            solver.Sweep, "round", lambda s, p: seen["rows"].append(len(p.target)) or sweep(s, p)
        )
        patch.setattr(Journal, "write", interrupted)
        attempt(out="resumed", **RUNS["gptq"])
    rank = torch.distributed.get_rank()
    seen["resumed"] = attempt(out="resumed", **RUNS["gptq"])["resumed_blocks"]
    seen["results"] = {name: attempt(out=f"{name}-{rank}", **run) for name, run in RUNS.items()}
    attempt(out="other", **RUNS["gptq"] | {"wbits": 3 + rank})
    attempt(out="few", calibration=torch.ones(1, 8, dtype=torch.int64), **RUNS["gptq"])
    attempt(out="lost", **RUNS["gptq"] | {"model": "./absent" if rank else "llama"})
    seen["again"] = attempt(out="resumed", **RUNS["gptq"])["resumed_blocks"]
    seen["planned"] = attempt(out="dry", model="llama", dry_run=True)["environment"]["world_size"]
    seen["rtn"] = len(attempt(out="rtn", model="llama", method="rtn", calibration=None)["layers"])
    solve = solver.solve
    if rank == 1:
        solver.solve = lambda *_: torch.empty(2**60, dtype=torch.uint8)
    attempt(out="failing", **RUNS["gptq"])
    seen["last"], solver.solve = seen["refusals"].pop(), solve
    seen["next"] = attempt(out="failing", **RUNS["gptq"])["environment"]["world_size"]
    Path(f"seen-{rank}.json").write_text(json.dumps(seen))


def launch(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *(word.format(port=port) for word in arguments)]
    paths = filter(None, [str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}  # this file imports helpers
    done = subprocess.run(command, capture_output=True, text=True, timeout=480, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.fixture
def inputs():
    tiny.save("llama", Path("llama"))
    tiny.save("mixtral", Path("mixtral"), num_local_experts=3)
    np.save("windows.npy", torch.randint(300, (45, 100)).numpy())
    np.save("test.npy", torch.randint(300, (16, 64)).numpy())


@pytest.mark.slow
def test_under_torchrun(inputs):
    done = launch(
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port={port}",
        __file__,
    )
    first, second = (json.loads(Path(f"seen-{rank}.json").read_text()) for rank in (0, 1))
    assert first["results"] == second["results"]
    for name, settings in RUNS.items():
        shared = first["results"][name]
        alone = quant.quantize(calibration="windows.npy", out=name, **COMMON | settings)
        assert (shared["environment"]["world_size"], alone["environment"]["world_size"]) == (2, 1)
        assert shared["eval"]["test"]["kl"] == pytest.approx(alone["eval"]["test"]["kl"], rel=0.15)
        assert not Path(f"{name}-1").exists()

    ours, theirs, resumed = (naive.tensors(f"{out}/model") for out in ("gptq-0", "gptq", "resumed"))
    name = "model.layers.0.self_attn.q_proj.qweight"
    assert (ours[name] == theirs[name]).float().mean() > 0.98  # only the order of sums differs
    assert first["resumed"] == 1 and all(torch.equal(ours[key], resumed[key]) for key in ours)
    assert (sum(first["tokens"]), sum(second["tokens"])) == (8 * 2200, 8 * 2300)  # 8 stages
    assert first["rows"][:7] == second["rows"][:7] == [32, 16, 16, 32, 48, 48, 32]
    assert (first["again"], first["planned"], first["rtn"]) == (2, 2, 14)
    assert "lost their connection" in first["last"] and "ran out of memory" in second["last"]
    reports = re.findall(r"Rank (\d) of 2 has failed: (.*)", done.stderr)
    assert reports == [("1", second["last"]), ("0", first["last"])]
    assert first["next"] == second["next"] == 2
    assert first["refusals"] == second["refusals"]
    assert "see different" in first["refusals"][1] and "cannot share" in first["refusals"][2]
    assert "absent" in first["refusals"][3]


@pytest.mark.slow
def test_under_accelerate(inputs):
    """`--multi_gpu` is what makes accelerate start several processes, with or without GPUs."""
    launcher = "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"
    address = "--main_process_ip=127.0.0.1", "--main_process_port={port}"
    settings = "model=llama", "dataset.path=windows.npy", "device=cpu", "eval=none", "json=true"
    done = launch(*launcher, *address, "-m", "quant.run", *settings)
    assert json.loads(done.stdout)["environment"]["world_size"] == 2
    assert done.stderr.count("Estimates") == 1


@pytest.fixture
def with_nccl(monkeypatch):
    """Real groups of one process, with gloo standing in for NCCL. Gives the two, by device."""
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    groups = {kind: dist.new_group(backend="gloo") for kind in ("cpu", "cuda")}
    monkeypatch.setattr(distributed, "_connect", groups.copy)
    yield groups
    dist.distributed_c10d.destroy_process_group()


@pytest.mark.parametrize(
    ("error", "printed"),
    [(Refusal("no memory"), "failed: no memory\n"), (KeyError("bug"), "KeyError: 'bug'\n")],
)
def test_a_failing_rank_speaks_and_then_aborts_nccl(with_nccl, monkeypatch, capsys, error, printed):
    steps, c10d = [], torch.distributed.distributed_c10d

    def watch(module, name):
        original = getattr(module, name)

        def watched(group):
            steps.append((name, group, capsys.readouterr().err))
            original(group)

        monkeypatch.setattr(module, name, watched)

    watch(torch.distributed, "destroy_process_group")
    watch(c10d, "_abort_process_group")
    with pytest.raises(type(error)), distributed.process_group():
        raise error
    assert [step[:2] for step in steps] == [
        ("destroy_process_group", with_nccl["cpu"]),
        ("_abort_process_group", with_nccl["cuda"]),
    ]
    assert steps[0][2].startswith("Rank 0 of 1 has failed") and steps[0][2].endswith(printed)
    assert with_nccl["cuda"] not in c10d._world.pg_map  # or the exit would destroy it


def test_a_refusal_that_all_share_is_no_failure_of_one_rank(with_nccl, capsys):
    with pytest.raises(distributed.SharedRefusal), distributed.process_group():
        raise distributed.SharedRefusal("no such file")
    assert not capsys.readouterr().err


if __name__ == "__main__":
    as_one_of_two()
