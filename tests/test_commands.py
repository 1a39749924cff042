"""The `vgpu` command and the manual's examples, run as a user would, outside the checkout."""

import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.helpers import ROOT, vgpu_command

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def run(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def test_doctor(tmp_path):
    result = run(tmp_path, "-m", "vgpu", "doctor")
    assert result.returncode == 0 and result.stdout.count("ok: ") == 2, result.stdout + result.stderr
    assert f"/{run(tmp_path, '-m', 'vgpu', 'doctor', '--bridge-name').stdout}" in result.stdout


def test_demo(tmp_path):
    result = run(tmp_path, "-m", "vgpu", "demo")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Peak in RAM: 128 MiB" in result.stdout and "equal the CPU's" in result.stdout


def test_a_bad_size_on_the_command_line(tmp_path):
    result = run(tmp_path, "-m", "vgpu", "demo", "--ram", "plenty")
    assert result.returncode == 2 and "'4GiB'" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.skipif(not version("torch").startswith("2.13"), reason="the README shows torch 2.13's figures")
def test_the_readmes_forecast():
    command, *shown = re.search(r"```console\n\$ vgpu (.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[
        1
    ].splitlines()
    printed = vgpu_command(*command.split(), status=1).stdout.splitlines()
    assert [line for line in shown if line not in printed] == ["..."] * shown.count("...")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_print_what_their_comments_say(tmp_path, page):
    source = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    result = run(tmp_path, "-c", source)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", source)
