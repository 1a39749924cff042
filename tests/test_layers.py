"""Imports point one way, as in the table in docs/design.md."""

import ast

from tests.helpers import ROOT

# From the bottom up. A module is in the layer of its longest prefix here, and may import that one and those before it.
LAYERS = [
    "vram",
    "vgpu._cards",
    "vgpu._machine",
    "vgpu.bridge",
    "vgpu._backend",
    "vgpu._cuda",
    "vgpu._report",
    "vgpu._sandbox",
    "vgpu._fit",
    "vgpu._site",
    "vgpu",
    "vgpu.cli",
    "vgpu.__main__",
    "pytest_vgpu",
]
WITHOUT_TORCH = {"vram", "vgpu._cards", "vgpu._machine", "vgpu._report"}


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len, default=None)


def imports():
    """Each importing layer, with the name that it imports and where, inside functions too."""
    for path in [*ROOT.glob("vgpu/**/*.py"), *ROOT.glob("vram/*.py"), ROOT / "pytest_vgpu.py"]:
        layer = layer_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path}:{node.lineno} is a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, prefix + alias.name, f"{path}:{node.lineno}") for alias in node.names)


def test_no_layer_imports_a_higher_one():
    ours = [(layer, layer_of(name), where) for layer, name, where in imports() if layer_of(name)]
    assert {layer for layer, _, _ in ours} >= set(LAYERS) - {"vgpu._cards"}
    assert [where for layer, other, where in ours if LAYERS.index(other) > LAYERS.index(layer)] == []


def test_the_layers_that_need_no_torch_import_none_that_does():
    found = [
        (layer_of(name) or name.split(".")[0], where) for layer, name, where in imports() if layer in WITHOUT_TORCH
    ]
    assert [where for other, where in found if other in {"torch", *LAYERS} - WITHOUT_TORCH] == []
