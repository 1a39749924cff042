"""Sparse and nested tensors."""

import pytest
import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db

from tests.device.compare import assert_identical, copy_to, gradients, tensors
from vgpu import VGPUDevice
from vram import VirtualVRAM

pytestmark = pytest.mark.filterwarnings("ignore")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr]


def built(dense, layout):
    indices, values = dense.new_tensor([0, 1, 1], dtype=torch.long), dense[0, :3]
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(torch.stack([indices, indices]), values, (2, 2), device=dense.device)
    return torch.sparse_csr_tensor(indices, indices[:1], values[:1], (2, 2), device=dense.device)


def changed_in_place(dense, layout):
    sparse = dense.to_sparse(layout=layout)
    values = sparse.values()
    sparse.mul_(2).neg_()
    seen = values.clone()
    sparse.add_(dense.T.to_sparse(layout=layout))
    return seen, sparse, sparse.clone().zero_()


def differentiated(dense, layout):
    sparse, other = dense.to_sparse(layout=layout).requires_grad_(), (dense + 1).requires_grad_()
    return gradients(torch.sparse.mm(sparse, other), (sparse, other))


CASES = {
    "built": built,
    "changed_in_place": changed_in_place,
    "differentiated": differentiated,
    "moved": lambda dense, layout: dense.cpu().to_sparse(layout=layout).to(dense.device).double(),
    "times_dense": lambda dense, layout: dense.to_sparse(layout=layout) @ dense,
    "times_sparse": lambda dense, layout: dense.to_sparse(layout=layout) @ dense.to_sparse(layout=layout),
    "added_to_dense": lambda dense, layout: dense + dense.to_sparse(layout=layout),
    "transposed": lambda dense, layout: dense.to_sparse(layout=layout).t().to_sparse_coo(),
    "empty": lambda dense, layout: torch.zeros(3, 3, layout=layout, device=dense.device),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("device", ["vgpu:0", "vgpu:1"])
def test_sparse(any_vgpu, second, device, case, layout):
    dense = torch.randn(5, 5).relu()
    actual = case(dense.to(device), layout)
    assert_identical(actual, case(dense, layout))
    assert {tensor.device for tensor in tensors(actual)} == {torch.device(device)}


@pytest.mark.parametrize(
    ("op", "layout"),
    [
        pytest.param(op, layout, id=f"{op.full_name}-{layout}")
        for op in op_db
        for layout in LAYOUTS
        if op.supports_sparse_layout(layout) and torch.float32 in op.supported_dtypes("cpu") and "empty" not in op.name
    ],
)
def test_sparse_opinfo(any_vgpu, op, layout):
    compared = 0
    for sample in list(op.sample_inputs("cpu", torch.float32))[:12]:
        try:
            inputs = (sample.input.to_sparse(layout=layout), *sample.args), sample.kwargs
            args, kwargs = copy_to("cpu", inputs)
            torch.manual_seed(0)
            expected = op(*args, **kwargs)
        except Exception:  # the CPU refuses many of the dense samples in this layout
            continue
        args, kwargs = copy_to("vgpu", inputs)
        assert_identical(op(*args, **kwargs), expected)
        compared += 1
    if not compared:
        pytest.skip("no sample runs on the CPU in this layout")


def test_sparse_gradients_train_an_embedding(any_vgpu):
    def train(device):
        torch.manual_seed(0)
        table = nn.Embedding(9, 4, sparse=True).to(device)
        optimizer = torch.optim.SparseAdam(table.parameters())
        for _ in range(2):
            table(torch.tensor([1, 5, 1], device=device)).square().sum().backward()
            optimizer.step()
        return table.weight, table.weight.grad

    assert_identical(train("vgpu"), train("cpu"))


def test_sparse_members_are_in_the_pool(vgpu):
    sparse = vgpu.eye(16).to_sparse()
    assert vgpu.vram.stats()["allocated"] == 16 * (4 + 2 * 8)
    assert "device='vgpu:0'" in repr(sparse) and sparse.indices().is_vgpu


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested(any_vgpu, layout):
    def run(device):
        torch.manual_seed(0)
        rows, layer = [torch.randn(length, 4).to(device) for length in (2, 5)], nn.Linear(4, 3).to(device)
        nested = torch.nested.nested_tensor(rows, layout=layout, requires_grad=True)
        padded = layer(nested * 2).relu().to_padded_tensor(0.0)
        padded.sum().backward()
        return padded, nested.grad.unbind(), layer.weight.grad, nested.detach().cpu().to(device).unbind()

    assert_identical(run("vgpu"), run("cpu"))


def test_transformer_fast_path_with_padding(any_vgpu):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        assert_identical(model.vgpu()(x.vgpu(), src_key_padding_mask=padding.vgpu()), expected)
    assert any_vgpu.vram._handle.stats()["scratch"] == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_modules_with_sparse_parameters_and_gradients_move_whole(vgpu, layout):
    module = nn.Embedding(4, 2, sparse=True)
    module.extra = nn.Parameter(torch.eye(2).to_sparse(layout=layout))
    module(torch.tensor([1])).sum().backward()
    for device in ("vgpu", "cpu"):
        module.to(device)
        assert module.extra.detach().values().device.type == module.weight.grad._values().device.type == device
        assert module.extra.to_dense().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_running_out_in_a_sparse_update_keeps_the_operand(layout):
    vgpu, dense = VGPUDevice(VirtualVRAM("1MiB")), torch.eye(300)
    sparse, other = (matrix.to_sparse(layout=layout).vgpu() for matrix in (dense, dense.roll(1, 0)))
    _ballast = vgpu.vram.allocate(vgpu.vram.size - vgpu.vram.stats()["allocated"] - 5000)
    with pytest.raises(torch.OutOfMemoryError):
        sparse.add_(other)
    assert_identical(sparse, dense.to_sparse(layout=layout))
