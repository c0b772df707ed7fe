"""The pretend GPU holds code to CUDA's rules, and counts what torch documents."""

import pytest
import torch

from fake_cuda import Race, fake_cuda
from quant_kernels import checks
from quant_kernels.precision import float32_products

WAITS = [
    lambda x: x.sum().item(),
    lambda x: bool(x.any()),
    lambda x: x.tolist(),
    lambda x: x.cpu(),
    lambda x: x.nonzero(),
    lambda x: x.unique(),
    lambda x: x[x > 0],
    lambda x: x[[0, 2]],
    lambda x: x[x[0].argmax()],
    lambda x: x.long().flatten().bincount(),
    lambda x: torch.linalg.cholesky(x),
    lambda x: torch.tensor([1.0], device=x.device),
    lambda x: x.copy_(torch.ones(4, 4)),
]


@pytest.mark.parametrize("arithmetic", [True, False])
def test_each_wait_is_counted_with_its_line(arithmetic):
    with fake_cuda(arithmetic=arithmetic) as gpu:
        for work in WAITS:
            with gpu.counting() as counts:
                work(torch.eye(4, device="cuda"))
            [(where, times)] = counts.syncs.items()
            assert f"test_fake_cuda.py:{work.__code__.co_firstlineno} " in where and times == 1


@pytest.mark.parametrize("arithmetic", [True, False])
def test_launches_and_bytes_are_counted(arithmetic):
    with fake_cuda(capacity=1000, arithmetic=arithmetic) as gpu:
        x = torch.ones(8, 8).pin_memory().to("cuda", non_blocking=True)
        y = (x.T[:4] @ x).relu_()
        y[y > 0] = 1
        assert y.is_cuda and y.device == torch.device("cuda:0") and gpu.used == 256 + 128
        assert gpu.counts.launches.total() == 5 and not gpu.counts.syncs
        assert gpu.counts.moved == {"in, pinned": 256}
        with pytest.raises(torch.OutOfMemoryError):
            x.repeat(3, 1)
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(8)
        del x, y
        assert gpu.used == 0 and gpu.counts.peak == 256 + 128 + 32


def test_races_are_found():
    with fake_cuda():
        side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
        with torch.cuda.stream(side), pytest.raises(Race):
            x + 1
        fetched = x.to("cpu", non_blocking=True)
        with pytest.raises(Race):
            fetched.sum()
        torch.cuda.current_stream().record_event().synchronize()
        assert fetched.sum() == 4
    with pytest.raises(Race, match="record_stream"), fake_cuda():
        side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x + 1
        del x


def test_a_graph_does_its_work_when_it_is_replayed():
    with fake_cuda() as gpu:
        x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x.add_(1) * 2
            with pytest.raises(RuntimeError, match="capturing"):
                torch.cuda.synchronize()
        with gpu.counting() as counts:
            graph.replay()
            graph.replay()
        assert counts.launches == {"graph": 2} and y.tolist() == [4, 4]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_triton_kernels_run(dtype):
    pytest.importorskip("triton")
    with fake_cuda() as gpu:
        error = checks.product_error((3, 32, 128, 32, False), 4, "triton", "cuda", dtype)
    assert error < checks.TOLERANCES[dtype]
    assert any(name.startswith("triton") for name in gpu.counts.launches)


@pytest.mark.parametrize(
    ("owner", "key", "value"),
    [
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_the_precision_of_products_is_set_and_restored(owner, key, value):
    def is_exact():
        x = torch.full((1, 1), 1 + 2**-20, device="cuda")
        return float(x @ x) > 1

    with fake_cuda(), float32_products():
        torch.backends.cuda.matmul.fp32_precision = "none"
        before = getattr(owner, key)
        setattr(owner, key, value)
        with float32_products():
            assert is_exact() and not torch.backends.cuda.matmul.allow_tf32
            with float32_products(tf32=True):
                assert not is_exact() and torch.backends.cuda.matmul.allow_tf32
            assert is_exact()
        assert getattr(owner, key) == value and not is_exact()
        setattr(owner, key, before)
        assert is_exact()
