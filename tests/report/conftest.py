import pytest

from tests.report.snapshots import Replay


@pytest.fixture
def replay(tmp_path, capsys):
    return Replay(tmp_path, capsys)
