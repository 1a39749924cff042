import subprocess
import sys

import pytest

from tests.helpers import write


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "conftest.py", "import torch")
    write(
        tmp_path / "test_it.py",
        """
        import pytest, torch

        @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
        def test_on_a_card():
            assert torch.ones(1, device="cuda:1").is_cuda and torch.cuda.get_device_name() == "Tesla T4"

        def test_on_the_cpu():
            assert torch.ones(1).is_cpu
        """,
    )
    return tmp_path


def test_flags_under_xdist(project):
    stdout = run_pytest(project, "--vgpu", "--vgpu-gpus", "2", "--vgpu-card", "t4", "-n", "2").stdout
    assert "2 passed" in stdout and "vgpu: 1 of 2 tests used a card (2 x Tesla T4)" in stdout


def test_settings_in_the_ini_file(project):
    write(project / "pyproject.toml", '[tool.pytest.ini_options]\nvgpu = true\nvgpu_gpus = 2\nvgpu_card = "t4"')
    assert "2 passed" in run_pytest(project).stdout


def test_without_the_flag_nothing_is_imported(tmp_path):
    write(tmp_path / "test_it.py", "import sys\ndef test(): assert not {'torch', 'vgpu', 'vram'} & set(sys.modules)")
    stdout = run_pytest(tmp_path).stdout
    assert "1 passed" in stdout and "vgpu" not in stdout


def test_a_bad_setting_is_a_usage_error(project):
    result = run_pytest(project, "--vgpu-card", "h10")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR and "Did you mean h100" in result.stderr
