"""Imports, cimports and includes point one way, as in the tree in docs/design.md."""

import graphlib
import re
from collections import Counter, defaultdict

import pytest

from tests.helpers import ROOT

CSRC = "vgpu/bridge/csrc"

# From the bottom up. A file is in the layer of its longest prefix here, and may import that one and those before it.
# A folder's `__init__` is listed where it assembles the folders inside.
LAYERS = [
    *(f"vram/{name}" for name in ("_base", "_pager", "_pool", "_ledger", "_driver", "_c_api")),
    "vram",
    "vram/_checks",
    "vgpu/_warnings",
    "vgpu/_unsupported",
    "vgpu/_patching",
    "vgpu/_cards",
    "vgpu/_machine",
    "vgpu/_runs",
    "vgpu/_nvml",
    *(f"{CSRC}/{name}" for name in ("slim", "core", "memory", "runtime", "host", "compute", "random", "card")),
    *(f"{CSRC}/{name}" for name in ("graphs", "dispatch", "races")),
    "vgpu/bridge",
    "vgpu/_backend",
    *(f"vgpu/_backend/{name}" for name in ("overrides", "adapters", "__init__")),
    "vgpu/_cuda",
    *(f"vgpu/_cuda/{name}" for name in ("ops", "graphs", "runtime", "kernels", "kernels/attention")),
    "vgpu/_cuda/kernels/__init__",
    *(f"vgpu/_cuda/{name}" for name in ("adapters", "tools", "distributed", "rules", "temporaries", "routing")),
    "vgpu/_cuda/races",
    "vgpu/_cuda/device_code",
    *(f"vgpu/_cuda/device_code/{name}" for name in ("ttir", "ttir/ops", "ttir/kernel", "triton", "__init__")),
    *(f"vgpu/_cuda/extensions{name}" for name in ("/cuda_home/include", "/cuda_home/include/vgpu", "/csrc")),
    *(f"vgpu/_cuda/extensions{name}" for name in ("/toolkit", "/compiler", "/runtime", "")),
    "vgpu/_cuda/own_extensions",
    "vgpu/_cuda/inductor",
    *(f"vgpu/_cuda/libraries{name}" for name in ("", "/bnb", "/flash", "/__init__")),
    *(f"vgpu/_cuda/{name}" for name in ("install", "__init__")),
    "vgpu/_report",
    *(f"vgpu/_report/{name}" for name in ("recording", "analysis", "advice", "render", "report", "build")),
    "vgpu/_sandbox",
    *(f"vgpu/_fit/{name}" for name in ("job", "dry_run", "weights")),
    "vgpu/_fit",
    *(f"vgpu/_fit/{name}" for name in ("pace", "notes", "watch")),
    "vgpu/_site",
    "vgpu",
    "vgpu/_forecast",
    "vgpu/_forecasting",
    "vgpu/__init__",
    "vgpu/cli",
    "vgpu/__main__",
    "vgpu/_plugin",
    "pytest_vgpu",
]
WITHOUT_TORCH = ("vram", *(f"vgpu/_{name}" for name in "patching cards machine runs nvml report sandbox".split()))

SUFFIXES = {".py", ".pyx", ".pxd", ".h", ".cpp"}
FILES = [path for top in ("vram", "vgpu") for path in (ROOT / top).rglob("*") if path.suffix in SUFFIXES]
FILES.append(ROOT / "pytest_vgpu.py")
IMPORT = re.compile(r"^ *(?:from ([\w.]+) c?import (\([^)]*\)|[^#\n]*)|c?import ([\w.]+))", re.MULTILINE)


def module_of(path):
    return str(path.relative_to(ROOT).with_suffix(""))


MODULES = set(map(module_of, FILES))


def resolve(name):
    """The module of ours that holds a dotted name, or else the name's top package."""
    assert not name.startswith("."), f"{name} is a relative import"
    parts = name.split(".")
    prefixes = ("/".join(parts[:count]) for count in range(len(parts), 0, -1))
    found = (each for prefix in prefixes for each in (prefix, f"{prefix}/__init__") if each in MODULES)
    return next(found, parts[0])


def needs(path):
    """What a file imports, inside functions too, or includes."""
    text = path.read_text()
    if path.is_relative_to(ROOT / CSRC):
        return {f"{CSRC}/{name}" for name in re.findall(r'^#include "(\w+/\w+)\.h"', text, re.MULTILINE)}
    found = set()
    for package, names, module in IMPORT.findall(text):
        members = [entry.split()[0] for entry in names.strip("()").split(",") if entry.strip()]
        found |= {resolve(module)} if module else {resolve(f"{package}.{member}") for member in members}
    return found - {module_of(path)}


NEEDS = [(path, needed) for path in FILES for needed in needs(path)]


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}/".startswith(f"{layer}/")), key=len)


@pytest.mark.parametrize(
    "path, needed",
    [
        ("vgpu/_cuda/install.py", "vgpu/_cuda/routing/recipes"),
        ("vram/_handles.pyx", "vram/_c_api"),
        (f"{CSRC}/dispatch/kernel.cpp", f"{CSRC}/card/rules"),
    ],
)
def test_each_language_is_read(path, needed):
    assert (ROOT / path, needed) in NEEDS


def test_each_folder_is_a_layer():
    assert {layer_of(module) for module in MODULES} == set(LAYERS)
    folders = {module.rpartition("/")[0] for module in MODULES}
    assert folders - set(LAYERS) == {"", CSRC, f"{CSRC}/slim/ATen"}


def test_no_layer_imports_a_higher_one():
    def height(module):
        return LAYERS.index(layer_of(module))

    ours = [(module_of(path), needed) for path, needed in NEEDS if needed in MODULES]
    assert [(module, needed) for module, needed in ours if height(needed) > height(module)] == []


def test_no_modules_import_each_other():
    graph = defaultdict(set)
    for path, needed in NEEDS:
        graph[module_of(path)] |= {needed} - {module_of(path)}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)  # raises for a cycle


def test_a_folder_is_small_enough_to_take_in():
    sizes = Counter(module.rpartition("/")[0] for module in MODULES)
    assert {folder: size for folder, size in sizes.items() if size >= 18} == {}


def test_the_layers_that_need_no_torch_import_none_that_does():
    allowed = (*WITHOUT_TORCH, "vgpu/bridge/_build", "vgpu/bridge/_sources")
    found = [(module_of(path), needed) for path, needed in NEEDS if module_of(path).startswith(WITHOUT_TORCH)]
    assert [pair for pair in found if pair[1].startswith(("torch", "vgpu")) and not pair[1].startswith(allowed)] == []
