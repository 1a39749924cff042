"""Moves test inputs to the device as they are laid out, and compares results bit for bit."""

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map


def seed():
    """As torch.manual_seed(0), which also formats the stack once for each accelerator that is absent."""
    torch.default_generator.manual_seed(0)
    torch.get_device_module().manual_seed_all(0)


def same_layout_on(device, tensor):
    if tensor.layout != torch.strided:
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
    storage = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    storage = storage.to(device, copy=True).untyped_storage()
    moved = torch.empty(0, dtype=tensor.dtype, device=device)
    moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(moved, tensor.is_conj())
    torch._C._set_neg(moved, tensor.is_neg())
    return moved.requires_grad_(tensor.requires_grad)


def copy_to(device, tree):
    def move(leaf):
        if isinstance(leaf, PackedSequence):
            return leaf.to(device)._replace(data=same_layout_on(device, leaf.data))
        if isinstance(leaf, torch.Tensor):
            return same_layout_on(device, leaf)
        return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf

    return tree_map(move, tree, is_leaf=lambda node: isinstance(node, torch.Size | PackedSequence))


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def gradients(outputs, inputs):
    outputs = [output for output in tensors(outputs) if output.requires_grad]
    inputs = [tensor for tensor in tensors(inputs) if tensor.requires_grad]
    if not outputs or not inputs:
        return []
    outputs = [output if output.layout == torch.strided else output.to_dense() for output in outputs]
    outputs = [output.abs() if output.is_complex() else output for output in outputs]  # a phase may be arbitrary
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(output.shape, dtype=output.dtype, generator=generator) for output in outputs]
    weights = [output.new_empty(output.shape).copy_(weight) for output, weight in zip(outputs, weights, strict=True)]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def bits(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().to_dense()
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_identical(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert not isinstance(got, torch.Tensor)
            assert got == wanted or (got != got and wanted != wanted)
            continue
        assert (got.shape, got.dtype, got.layout) == (wanted.shape, wanted.dtype, wanted.layout)
        if wanted.numel() and not torch.equal(bits(got), bits(wanted)):
            torch.testing.assert_close(got.cpu(), wanted.cpu(), rtol=0, atol=0, equal_nan=True)  # says where
            raise AssertionError("equal values, but zeros or NaNs of another sign")
