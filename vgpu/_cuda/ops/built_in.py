"""Which CUDA kernels the dispatcher has, and which of them came with torch."""

import torch

_PREFIXES = ("", "Sparse", "SparseCsr", "NestedTensor", "Quantized")

kernels: set[tuple[str, str]] = set()  # those of torch's own libraries, by op and the prefix of the dispatch key


def registered() -> set[tuple[str, str]]:
    ops_with = torch._C._dispatch_get_registrations_for_dispatch_key
    return {(op.removeprefix("aten::"), prefix) for prefix in _PREFIXES for op in ops_with(f"{prefix}CUDA")}


def note() -> None:
    """Call it before any Python code has registered a kernel."""
    kernels.update(registered())
