import copy
import gzip
import os
import pickle
import random
import subprocess
import sys

import pytest

from tests.helpers import GiB, MiB, vgpu_command
from tests.report.snapshots import as_torch_writes, fragment_until_it_fails, recording_ledger
from vgpu._report.recording import pickles
from vgpu.cli import main


def sample(settings=""):
    ledger = recording_ledger(20 * GiB if not settings else 12 * GiB + 100 * MiB, settings=settings)
    held = [ledger.book(size) for size in (1000, 3 * MiB, 44 * MiB)]
    ledger.record_history(context=None, clear=True)
    held.pop().refund()
    ledger.empty_cache()
    held += fragment_until_it_fails(ledger)
    return as_torch_writes(ledger)


def refusal(result):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1)
    return err


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "it is empty"),
        (b'{"segments": []}', "not a binary pickle"),
        (b"PK\x03\x04", "torch.save"),
        (gzip.compress(b"x", mtime=0), "unpack it first"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps({"segments": []})[:-3], "truncated"),
        (b"\x80\x04}r\xff\xff\xff\x7f.", "damaged"),
        ({"weights": [1.0]}, "has no 'segments'"),
        ({"segments": [], "device_traces": [[]]}, "no memory on any device"),
        ({"segments": [3]}, "damaged"),
        ({"segments": [], "device_traces": [[{}] * 1000] * 6000}, "the limit is 5,000,000"),
    ],
)
def test_files_that_are_not_snapshots(data, reason, replay):
    assert reason in refusal(replay(data))


def test_nothing_in_a_pickle_is_called(replay, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert "mkdir', which was not loaded" in refusal(replay({"segments": [MakesAFolder()]}))
    assert not (tmp_path / "made").exists()


def test_paths(tmp_path, capsys):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(pickles.LARGEST_FILE + 1)
    os.mkfifo(tmp_path / "pipe")
    for name, reason in [("huge", "limit is 1 GiB"), ("pipe", "not a regular file"), ("absent", "No such file")]:
        assert reason in refusal((main(["replay", str(tmp_path / name)]), *capsys.readouterr()))


def test_options(replay, tmp_path):
    assert "Did you mean h100" in refusal(replay(sample(), "--card", "h10"))
    assert "must be >= 20" in refusal(replay(sample(), "--alloc-conf", "max_split_size_mb:1"))
    assert "key:value" in refusal(replay(sample(), "--alloc-conf", "expandable_segments=True"))
    assert "would overwrite the snapshot" in refusal(replay(sample(), "--html", replay.path))
    with pytest.raises(SystemExit, match="2"):
        replay(sample(), "--html", tmp_path / "absent" / "page.html")


def test_a_history_with_gaps(replay):
    data = sample()
    data["device_traces"][0] = [event for event in data["device_traces"][0] if "free_" not in event["action"]]
    assert "without skip_actions" in refusal(replay(data))


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_damage_gives_a_report_or_a_refusal(settings, replay):
    rng, original, statuses = random.Random(0), sample(settings), set()
    for _ in range(200):
        data = copy.deepcopy(original)
        blocks = [block for segment in data["segments"] for block in segment["blocks"]]
        record = rng.choice([data, data["allocator_settings"], *data["segments"], *blocks, *data["device_traces"][0]])
        key = rng.choice(list(record))
        nearby = [record[key] + step for step in (1, -512, 2 * MiB)] * 3 if type(record[key]) is int else []
        record[key] = rng.choice([None, -1, 0, 1, 2**59, 2**70, "alloc", "oom", "segment_unmap", [[]], True, *nearby])
        status, out, err = replay(data, *rng.choice([(), ("--card", "t4"), ("--alloc-conf", "max_split_size_mb:99")]))
        assert bool(err) == (status == 2) != bool(out)
        statuses.add(status)
    assert statuses == {0, 1, 2}


@pytest.mark.parametrize("command", [["replay", "other.pickle"], ["fit", "train.py"]])
@pytest.mark.parametrize("name", ["memory.pickle", "train.py", "misnamed.html", "link.html"])
def test_only_a_page_is_replaced(tmp_path, command, name):
    contents = {"other.pickle": pickle.dumps(sample()), "train.py": b"import config"}
    contents |= dict.fromkeys(["memory.pickle", "misnamed.html"], contents["other.pickle"])
    for each, content in contents.items():
        (tmp_path / each).write_bytes(content)
    (tmp_path / "link.html").symlink_to("train.py")
    stderr = vgpu_command(command[0], "--html", name, command[1], cwd=tmp_path, status=2).stderr
    assert f"would overwrite {name}" in stderr
    assert contents == {each: (tmp_path / each).read_bytes() for each in contents}


def test_an_earlier_page_is_replaced(replay, tmp_path):
    for card in ("t4", "l4"):
        replay(sample(), "--card", card, "--html", tmp_path / "page")
    assert " on l4" in (tmp_path / "page").read_text()


@pytest.mark.parametrize("redirection", ["> /dev/full", ">&-", "--html /dev/full"])
def test_a_report_that_cannot_be_written_is_no_verdict(tmp_path, redirection):
    (tmp_path / "file").write_bytes(pickle.dumps(sample()))
    command = f"{sys.executable} -m vgpu replay file {redirection}"
    result = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and "cannot write" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("protocol", [2, 4])
def test_too_many_events_are_refused_before_they_are_unpickled(replay, monkeypatch, protocol):
    data = sample()
    data["device_traces"][0] = [{"action": "alloc", "addr": 1 << 46, "size": 512} for _ in range(300)]
    monkeypatch.setattr(pickles, "MOST_RECORDS", 250), monkeypatch.delattr(pickles, "_unpickle")
    assert "the limit is 250" in refusal(replay(pickle.dumps(data, protocol)))
