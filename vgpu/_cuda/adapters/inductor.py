"""Compilers that would make CUDA code run the graph's ops one by one instead."""

import functools
import logging
import sys
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from vgpu import _patching


@functools.cache
def say_once() -> None:
    print("vgpu: torch.compile makes no Triton code on a virtual card; the graph's ops run one by one", file=sys.stderr)


def _uses_a_card(graph: Any, inputs: Any) -> bool:
    nodes = [node for module in graph.modules() if hasattr(module, "graph") for node in module.graph.nodes]
    values = tree_leaves([list(inputs), [node.meta.get("example_value", node.meta.get("val")) for node in nodes]])
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)


def _bypass_inductor(module: ModuleType) -> None:
    def compile_fx(generate: Any, model_: Any, example_inputs_: Any, *args: Any, **kwargs: Any) -> Any:
        if not _uses_a_card(model_, example_inputs_):
            return generate(model_, example_inputs_, *args, **kwargs)
        if module.V.aot_compilation:
            raise NotImplementedError("vgpu does not support AOTInductor for a card: it makes Triton and CUDA code")
        say_once()
        return torch._dynamo.lookup_backend("aot_eager")(model_, example_inputs_)

    _patching.wrap(module, "compile_fx", compile_fx, "Inductor would make Triton code for a card")


def install() -> None:
    torch._C._jit_override_can_fuse_on_gpu(False)
    # Torch's CPU build would warn every program that makes an optimizer.
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda record: "triton not found" not in str(record.msg))
    _patching.on_import("torch._inductor.compile_fx", _bypass_inductor)
