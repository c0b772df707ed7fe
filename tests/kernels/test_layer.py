"""A packed layer holds its weights once, and still shows them as they are stored."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import quant
from fake_cuda import fake_cuda
from places import FAST_PLACES, needs_native
from quant_kernels import WIDTHS, PackedEmbedding, PackedLinear
from quant_kernels.checks import distance, random_weight
from quant_kernels.columns import laid_out_bytes


def assert_holds(layer, weight):
    for found in (layer.state_dict(), layer.packed.tensors()):
        assert list(found) == ["qweight", "qzeros", "scales", "g_idx"]
        assert all(each.is_contiguous() for each in found.values())
        torch.testing.assert_close(found, weight.tensors(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("backend", "device"), FAST_PLACES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_the_stored_layout_is_rebuilt_exactly(backend, device, bits, monkeypatch):
    module = {"cpu": "cpu", "triton": "triton_product"}[backend]
    monkeypatch.setattr(f"quant_kernels.{module}.CODES_AT_ONCE", 2**12)  # several runs
    for shape in [(128, 64, 32, False), (37, 83, 16, False), (70, 160, 64, True)]:
        weight, _ = random_weight(*shape[:3], bits, shape[3])
        layer = PackedLinear(weight, backend=backend).to(device)
        layer.prepare()
        assert_holds(layer, weight)


@pytest.mark.parametrize(("backend", "device"), FAST_PLACES)
@pytest.mark.parametrize(("bits", "shuffled"), [(3, False), (4, True)])
def test_weights_are_held_once(backend, device, bits, shuffled):
    layer = PackedLinear(random_weight(128, 256, 128, bits, shuffled)[0], None, backend).to(device)
    stored = [weakref.ref(each) for each in (layer.qweight, layer.qzeros, layer.scales)]
    layer.prepare()
    layer.state_dict(), layer.packed, layer.half().to(device)
    gc.collect()
    assert [each() for each in stored] == [None] * 3
    held = sum(each.nbytes for each in layer.buffers()) - layer.g_idx.nbytes
    assert held == laid_out_bytes(128, 256, bits, 128)


@pytest.mark.parametrize(("backend", "device"), FAST_PLACES)
def test_a_used_layer_can_be_copied_moved_and_loaded(backend, device):
    (weight, matrix), (other, its_matrix) = (random_weight(24, 64, 32, 3, True) for _ in range(2))
    layer, x = PackedLinear(weight, backend=backend).to(device), torch.randn(2, 64, device=device)
    y = layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), y)
        assert_holds(twin.bfloat16().cpu(), weight)
        assert twin.to("meta").qweight.is_meta
    layer.scales = 2 * layer.scales
    assert distance(layer(x), 2 * x.cpu().double() @ matrix.T) < 0.02
    layer.load_state_dict(other.tensors())
    assert distance(layer(x), x.cpu().double() @ its_matrix.T) < 0.02


@pytest.mark.parametrize(("backend", "device"), FAST_PLACES)
def test_grids_that_a_kernel_rounds_are_kept(backend, device):
    weight, _ = random_weight(24, 64, 32, 4)
    weight = replace(weight, scales=torch.rand(2, 24), qzeros=15 * torch.rand(2, 24))
    layer = PackedLinear(weight, backend=backend).to(device)
    layer.prepare()
    assert_holds(layer.half(), weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_an_embedding_reads_only_its_rows(bits):
    weight, matrix = random_weight(45, 83, 16, bits, True)
    rows = torch.randperm(45)
    assert distance(weight.look_up(rows), matrix[rows]) < 1e-6
    embedding = PackedEmbedding(PackedLinear(weight), torch.nn.Embedding(45, 83))
    embedding.table.prepare()
    assert embedding.table.qweight is embedding.table.qweight  # nothing is rebuilt
    assert distance(embedding(rows.view(5, 9)), matrix[rows].view(5, 9, 83)) < 1e-6


def test_a_loaded_model_is_counted_once_and_saved_as_it_was(run, tmp_path):
    checkpoint = run(method="rtn", wbits=3)["checkpoint"]
    model = quant.load(checkpoint, "cpu")
    stored = quant.load(checkpoint, "cpu", backend="reference")
    assert model.get_memory_footprint() < 1.05 * stored.get_memory_footprint()
    model.save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    torch.testing.assert_close(saved, dict(stored.state_dict()), rtol=0, atol=0)


@needs_native
def test_a_layer_that_changes_its_device_changes_its_back_end():
    weight, matrix = random_weight(24, 64, 32, 4, False)
    x = torch.randn(2, 64)
    with fake_cuda():
        layer = PackedLinear(weight, backend="cpu").to("cuda")
        assert distance(layer(x.to("cuda")).cpu(), x.double() @ matrix.T) < 0.02
        with pytest.raises(RuntimeError, match="CUDA_VISIBLE_DEVICES"):
            layer._replicate_for_data_parallel()
