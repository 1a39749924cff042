import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.skipif("VGPU_MACHINE" in os.environ, reason="this process has the cards")
def test_the_same_under_the_cuda_name():
    command = [sys.executable, "-m", "vgpu", "run", "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/extending"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
