"""The builder, driven with a stand-in compiler so that no test waits for a real build."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import python
from vgpu.bridge import _build, _sources
from vgpu.bridge._recipe import Recipe, Route, Temporaries, When
from vgpu.cli import main

BUILD = "from vgpu.bridge._build import find_or_build; print(find_or_build())"

COMPILER = """#!/bin/sh
echo run >> "$0.log"
while [ "$1" != -o ]; do shift; done
echo half > "$2"
sleep "${COMPILER_DELAY:-0}"
echo whole >> "$2"
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    compiler = tmp_path / "cxx"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("VGPU_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def builds(cache):
    log = cache.parent / "cxx.log"
    return len(log.read_text().split()) / (len(_sources.UNITS) + 1) if log.exists() else 0


def fake_torch(folder, monkeypatch, version):
    (folder / "torch").mkdir(exist_ok=True)
    (folder / "torch/__init__.py").touch()
    (folder / "torch/version.py").write_text(f"__version__ = '{version}'\n")
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_builds_once_and_says_so(cache, capsys):
    library = _build.find_or_build()
    assert library.parent == cache and "building the bridge" in capsys.readouterr().err
    assert _build.find_or_build() == library and capsys.readouterr().err == "" and builds(cache) == 1


def test_the_default_cache_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("VGPU_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert _build.cache_folder() == tmp_path / "vgpu"


def test_another_torch_or_source_is_another_library(cache, tmp_path, monkeypatch):
    torch = _build.find_torch()
    names = {_build.library_name(torch), _build.library_name(torch._replace(build="cuda = '13.0'"))}
    monkeypatch.setattr(_build, "VRAM_HEADER", tmp_path / "cxx")
    assert len(names | {_build.library_name(torch)}) == 3


def test_a_prebuilt_library_needs_no_compiler_or_cache(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(_build, "PREBUILT", tmp_path / "prebuilt")
    prebuilt = _build.find_or_build(_build.PREBUILT)
    monkeypatch.setenv("CXX", "missing")
    assert _build.find_or_build() == prebuilt and not cache.exists()


def test_concurrent_builds_make_one_library(cache, monkeypatch):
    monkeypatch.setenv("COMPILER_DELAY", "1")
    builders = [subprocess.Popen([sys.executable, "-c", BUILD], stdout=subprocess.PIPE) for _ in range(4)]
    assert len({builder.communicate()[0] for builder in builders}) == 1
    assert [builder.returncode for builder in builders] == [0] * 4 and builds(cache) == 1


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_nothing_in_the_way(cache, interruption):
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {BUILD}"
    env = {**os.environ, "COMPILER_DELAY": "30"}
    builder = subprocess.Popen([sys.executable, "-c", script], env=env, start_new_session=True)
    while len(list(cache.glob("*/*.o"))) < len(_sources.UNITS):
        assert builder.poll() is None
        time.sleep(0.01)
    os.killpg(builder.pid, interruption)
    assert builder.wait() != 0 and not list(cache.glob("*.so"))
    assert _build.find_or_build().read_bytes().startswith(b"half\nwhole")
    assert not [path for path in cache.iterdir() if path.is_dir()]


def test_a_truncated_library_is_rebuilt(cache):
    library = _build.find_or_build()
    whole = library.read_bytes()
    library.write_bytes(whole[:-5])
    assert _build.find_or_build().read_bytes() == whole


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"CXX": "", "PATH": ""}, "apt-get install g++"),
        ({"CXX": "no-such-c++"}, "CXX names 'no-such-c++'"),
        ({"CXX": "sh -c 'echo old compiler; exit 3'"}, "old compiler"),
        ({"VGPU_CACHE_DIR": "/dev/null/cache"}, "Set VGPU_CACHE_DIR"),
    ],
)
def test_failures_give_the_fix(cache, monkeypatch, capsys, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor"]) == 1
    assert advice in capsys.readouterr().err


def test_an_unsupported_torch_gives_the_fix(cache, tmp_path, monkeypatch):
    fake_torch(tmp_path, monkeypatch, "2.1.0+cu121")
    result = python("import vgpu; vgpu.init_vgpu_backend()", check=False)
    assert "not torch 2.1.0+cu121. Run: pip install" in result.stderr


def test_a_library_that_does_not_load_gives_the_fix_and_torch_is_unharmed(cache):
    python("""
        import pytest, torch, vgpu
        for _ in range(2):
            with pytest.raises(RuntimeError, match="could not load its bridge.*Delete"):
                vgpu.VGPUDevice()
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    """)


def test_python_and_cpp_agree_on_a_recipe(tmp_path):
    plan = (_sources.SOURCES / "core/plan.h").read_text()
    definitions = plan[plan.index("enum class Route") : plan.index("constexpr uint64_t bit")]
    facts = {f"offsetof(Recipe, {name})": getattr(Recipe, name).offset for name, _ in Recipe._fields_}
    facts |= {f"sizeof(Recipe::{name})": getattr(Recipe, name).size for name, _ in Recipe._fields_}
    facts |= {f"int({type(each).__name__}::{each.name.lower()})": each.value for each in (*Route, *Temporaries)}
    facts |= {f"k{each.name.title().replace('_', '')}": each.value for each in When if each}
    facts["sizeof(Recipe)"] = ctypes.sizeof(Recipe)
    checks = "".join(f"static_assert({fact} == {value});\n" for fact, value in facts.items())
    source = f"#include <cstddef>\n#include <cstdint>\n{definitions}{checks}"
    result = subprocess.run(["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-"], input=source, text=True, check=False)
    assert result.returncode == 0
