"""The `vgpu` command, run as a user would, outside the checkout."""

import re
import shlex

import pytest

from tests.helpers import vgpu_command
from vgpu import cli


def test_doctor(tmp_path):
    printed = vgpu_command("doctor", cwd=tmp_path).stdout
    assert printed.count("ok: ") == 2 and f"/{vgpu_command('doctor', '--bridge-name', cwd=tmp_path).stdout}" in printed


def test_demo(tmp_path):
    printed = vgpu_command("demo", cwd=tmp_path).stdout
    assert "Peak in RAM: 128 MiB" in printed and "equal the CPU's" in printed


def test_a_bad_size_on_the_command_line():
    stderr = vgpu_command("demo", "--ram", "plenty", status=2).stderr
    assert "'4GiB'" in stderr and "Traceback" not in stderr


def test_no_command_gets_the_help():
    assert "examples:" in vgpu_command(status=2).stderr


@pytest.mark.parametrize("command", ["", "run", "fit", "replay", "cards", "doctor", "demo"])
def test_the_help_has_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.parse([*command.split(), "--help"])
    examples = re.findall(r"^  vgpu (.*)", capsys.readouterr().out, re.MULTILINE)
    assert examples and all(cli.parse(shlex.split(example, comments=True)).run for example in examples)
