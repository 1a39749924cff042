"""The pytest plugin. It stands outside the package so that a run without `--vgpu` imports nothing of ours."""

from __future__ import annotations

import os
import sys
from typing import Any

import pytest

_SETTINGS = {
    "card": "the card, one of `vgpu cards` (default: a100)",
    "gpus": "how many cards (default: 1)",
    "memory": "each card's memory, such as 8GiB (default: the card's own)",
    "compile": "eager to run torch.compile's graphs op by op (the default), or inductor to run their Triton kernels",
}
_SWITCHES = {
    "flash_attn": "do not supply the flash_attn package",
    "race_check": "do not look for races",
    "kernel_check": "build CUDA extensions for speed, with no checks and no lockstep",
}

_OUTCOMES = {
    "unsupported": ("OUTCOME", "fail (the default), skip or xfail the tests that meet a limit of vgpu's"),
    "known_failures": ("FILE", "a file that lists the tests that are expected to fail on vgpu"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vgpu", "virtual CUDA cards")
    group.addoption("--vgpu", action="store_true", help="run the tests with virtual CUDA cards")
    parser.addini("vgpu", "run the tests with virtual CUDA cards", type="bool")
    for name, text in _SETTINGS.items():
        group.addoption(f"--vgpu-{name}", metavar=name.upper(), help=f"{text}; implies --vgpu")
        parser.addini(f"vgpu_{name}", text)
    for name, text in _SWITCHES.items():
        group.addoption(f"--vgpu-no-{name.replace('_', '-')}", action="store_true", help=f"{text}; implies --vgpu")
        parser.addini(f"vgpu_no_{name}", text, type="bool")
    for name, (metavar, text) in _OUTCOMES.items():
        group.addoption(f"--vgpu-{name.replace('_', '-')}", metavar=metavar, help=f"{text}; implies --vgpu")
        parser.addini(f"vgpu_{name}", text)
    group.addoption(
        "--vgpu-memory-report",
        type=int,
        metavar="N",
        help="show the N tests that take the most card memory (0 for all); implies --vgpu",
    )
    group.addoption("--vgpu-list-unused", action="store_true", help="list the tests that used no card; implies --vgpu")


def _from_ini(config: pytest.Config, parser: pytest.Parser, name: str) -> Any:
    try:
        return config.getini(f"vgpu_{name}") or None
    except (TypeError, pytest.UsageError):  # under [tool.pytest], a number is not taken for text
        parser.addini(f"vgpu_{name}", _SETTINGS[name], type="int")
        return str(config.getini(f"vgpu_{name}"))


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser) -> None:
    """A conftest file may import torch."""
    options = vars(early_config.known_args_namespace)
    given = {name: options[f"vgpu_{name}"] for name in _SETTINGS if options[f"vgpu_{name}"] is not None}
    turned_off = {name for name in _SWITCHES if options[f"vgpu_no_{name}"]}
    flags = [value for name, value in options.items() if name.partition("_")[0] == "vgpu"]
    if all(value is None or value is False for value in flags) and not early_config.getini("vgpu"):
        return
    import vgpu

    card, gpus, memory, compile = (
        given[name] if name in given else _from_ini(early_config, parser, name) for name in _SETTINGS
    )
    switches: dict[str, Any] = {
        name: False for name in _SWITCHES if name in turned_off or early_config.getini(f"vgpu_no_{name}")
    }
    if gpus is not None and not str(gpus).isdecimal():
        raise pytest.UsageError(f"vgpu: the number of cards must be a whole number, not {gpus!r}")
    if "torch._C" in sys.modules and not vgpu._machine.installed:
        raise pytest.UsageError("vgpu: another plugin has imported torch already. Run `vgpu run pytest ...` instead.")
    try:
        vgpu.as_cuda(card, None if gpus is None else int(gpus), memory=memory, compile=compile, **switches)
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"vgpu: {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "real_gpu: skip the test where the cards are vgpu's")
    config.addinivalue_line("markers", "gpu_memory_limit(size): fail the test if it takes more of a virtual card")
    if "VGPU_MACHINE" not in os.environ:  # the cards may also come from `vgpu run`, or from a conftest file
        return
    from vgpu._plugin import expectations, memory, unsupported, usage

    outcome = config.getoption("vgpu_unsupported") or config.getini("vgpu_unsupported") or "fail"
    if outcome not in unsupported.OUTCOMES:
        raise pytest.UsageError(f"vgpu: --vgpu-unsupported must be fail, skip or xfail, not {outcome!r}")
    known_failures = None
    if name := config.getoption("vgpu_known_failures"):
        known_failures = config.invocation_params.dir / os.path.expanduser(name)
    elif name := config.getini("vgpu_known_failures"):
        known_failures = (config.inipath.parent if config.inipath else config.rootpath) / name
    if (rows := config.getoption("vgpu_memory_report")) is not None and rows < 0:
        raise pytest.UsageError(f"vgpu: --vgpu-memory-report takes a number of tests, or 0 for all, not {rows}")
    plugins = (
        usage.Usage(config.getoption("vgpu_list_unused")),
        expectations.Expectations(known_failures),
        memory.Memory(rows, is_reported=rows is not None or bool(config.getoption("xmlpath", None))),
        unsupported.UnsupportedTests(outcome),
    )
    for plugin in plugins:
        config.pluginmanager.register(plugin, f"vgpu-{type(plugin).__name__}")
