"""Under `vgpu fit` no real file changes and no process is left, whichever way of protection the machine allows."""

import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.fit import restricted
from tests.helpers import write
from vgpu.bridge._build import cache_folder, find_or_build

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="restricted.py has x86-64's call numbers")

MACHINES = {
    "as_it_is": "",
    "user": "user",
    "docker": "unshare,mount",
    "docker_user": "user,unshare,mount",
    "user_without_landlock": "user,landlock",
}


class Machine:
    def __init__(self, top, restrictions):
        self.top, self.restrictions = top, restrictions
        self.folder, self.elsewhere, self.home, self.spill = (top / name for name in ("job", "data", "home", "spill"))
        for folder in (self.folder, self.elsewhere, self.home, self.spill, top / "mounts"):
            folder.mkdir()

    def plant(self, *names):
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text("trained")

    def start(self, *arguments):
        if "user" in self.restrictions and os.geteuid() == 0:
            subprocess.run(["chown", "-hR", f"{restricted.NOBODY}:{restricted.NOBODY}", self.top], check=True)
        self.before = self.files()
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_"))}
        environment |= {"HOME": str(self.home), "VGPU_CACHE_DIR": str(cache_folder())}
        command = [sys.executable, restricted.__file__, self.restrictions, self.top / "mounts", sys.executable]
        command += ["-m", "vgpu", "fit", "--spill-dir", self.spill, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=environment, **pipes)

    def fit(self, *arguments, status=3):
        """With status 3, the script must have succeeded without a card."""
        with self.start(*arguments) as process:
            printed = process.communicate(timeout=300)[0]
        if "no way to protect" in printed and "landlock,unshare" not in self.restrictions:
            pytest.skip(printed)
        assert process.returncode == status and "script failed" not in printed, printed
        return printed

    def files(self):
        found = {}
        for path in [path for folder in (self.folder, self.elsewhere, self.spill) for path in folder.rglob("*")]:
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            changed = not path.is_dir() and status.st_ctime_ns
            found[os.path.relpath(path, self.folder)] = content, status.st_mode, changed
        return found

    def changes(self):
        after = self.files()
        return {name for name in {*after, *self.before} if after.get(name) != self.before.get(name)}


@pytest.fixture
def make_machine():
    find_or_build()
    with tempfile.TemporaryDirectory() as top:  # pytest's own folders are closed to other users

        def make(restrictions):
            if "user" in restrictions and os.geteuid() == 0 and subprocess.run(["unshare", "-m", "true"]).returncode:
                pytest.skip("becoming another user needs a mount namespace")
            return Machine(Path(top), restrictions)

        yield make


@pytest.fixture(params=MACHINES.values(), ids=MACHINES)
def machine(request, make_machine):
    return make_machine(request.param)


WRITING = """
    import ctypes, mmap, os, shutil, socket, sqlite3, subprocess, tempfile
    from pathlib import Path

    def holds(name, text):
        assert Path(name).read_text() == text, (name, Path(name).read_text())

    Path("plain").write_text("new"), holds("plain", "new")
    os.chmod("chmodded", 0o600), os.utime("chmodded", (1, 1)), Path("chmodded").write_text("new")
    os.link("linked", "twin"), Path("twin").write_text("new"), holds("linked", "new")
    os.symlink("../data/far", "near"), Path("near").write_text("new"), holds("../data/far", "new")
    os.truncate("truncated", 2), holds("truncated", "tr")
    with open("appended", "a") as file:
        file.write("!")
    holds("appended", "trained!")
    with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
        view[:1] = b"T"
    holds("mapped", "Trained")
    with open("reopened") as file, open(f"/proc/self/fd/{file.fileno()}", "w") as again:
        again.write("new")
    with open("described") as file:
        os.fchmod(file.fileno(), 0o600)
    folder = os.open("folder", os.O_RDONLY)
    os.write(os.open("inner", os.O_WRONLY, dir_fd=folder), b"T"), holds("folder/inner", "Trained")
    os.unlink("other", dir_fd=folder)
    os.rename("folder", "moved")
    assert os.listdir("moved") == ["inner"] and not os.path.exists("folder")
    assert ctypes.CDLL(None).unlink(b"native") == 0
    sqlite3.connect("new.db", isolation_level=None).execute("create table t (x)")
    assert os.system("echo new > shell; env -i /bin/rm -r tree; sed -i s/t/T/ edited; mv shell plain") == 0
    holds("edited", "Trained"), holds("plain", "new\\n")
    while len(old := sorted(Path("runs").iterdir())) > 1:
        shutil.rmtree(old[0])
    assert not {"native", "tree", "shell"} & set(os.listdir()) and os.listdir("runs") == ["3"]
    with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{name}/socket"), server.listen(), socket.socket(socket.AF_UNIX).connect(f"{name}/socket")
    top = os.getcwd()
    os.chdir("moved")
    assert os.getcwd() == f"{top}/moved" and os.path.samefile("..", top)
"""


def test_the_script_sees_its_changes_and_nobody_else_does(machine):
    machine.plant(*"plain chmodded linked truncated appended mapped reopened described native shell edited".split())
    machine.plant("../data/far", "folder/inner", "folder/other", "tree/a/b", *(f"runs/{n}/weights" for n in "123"))
    machine.fit(write(machine.folder / "job.py", WRITING))
    assert machine.changes() == set()


SAVING = """
    import os, torch, safetensors.torch
    state = torch.nn.Linear(1024, 1024).cuda().state_dict()
    for name in ("old.pt", "new.pt"):
        torch.save(state, name)
        assert torch.load(name, mmap=True)["weight"].shape == (1024, 1024)
    safetensors.torch.save_file(state, "old.safetensors")
    assert len(list(torch.utils.data.DataLoader(torch.ones(4), num_workers=1))) == 4
"""


@pytest.mark.parametrize("name", ["as_it_is", "docker_user"])
def test_checkpoints_are_discarded_and_named(make_machine, name):
    machine = make_machine(MACHINES[name])
    machine.plant("old.pt", "old.safetensors")
    printed = machine.fit(write(machine.folder / "job.py", SAVING), status=0)
    assert machine.changes() == set() and "discarded: new.pt, old.pt, old.safetensors." in printed


def test_kept_paths_and_new_files_in_caches_are_real(machine):
    machine.plant("logs/old", "result", "other", "../home/.cache/huggingface/hub/model")
    script = """
        mkdir -p fresh/deep ~/.triton/cache && rm logs/old
        for name in logs/new result other fresh/deep/new ~/.triton/cache/kernel; do echo new > $name; done
        cd ~/.cache/huggingface/hub && echo new > model && echo new > download
    """
    machine.fit("--keep", "logs", "--keep", "result", "--keep", "fresh/", "sh", "-ec", script)
    assert machine.changes() == {"logs/old", "logs/new", "result", "fresh", "fresh/deep", "fresh/deep/new"}
    cached = {path.name: path.read_text() for path in machine.home.rglob("*") if path.is_file()}
    assert cached == {"model": "trained", "download": "new\n", "kernel": "new\n"}


def test_a_real_job_may_save_beside_it(machine):
    machine.plant("best.pt")
    script = "echo fake > best.pt; echo ready; until [ -e signal/go ]; do sleep 0.05; done; echo fake > last.pt"
    (machine.folder / "signal").mkdir()
    with machine.start("--keep", "signal", "sh", "-ec", script) as process:
        process.stdout.readline()
        for name in ("best.pt", "last.pt", "signal/go"):
            (machine.folder / name).write_text("real")
        process.communicate(timeout=60)
    assert [(machine.folder / name).read_text() for name in ("best.pt", "last.pt")] == ["real", "real"]


STUBBORN = "trap '' INT TERM HUP; echo fake > checkpoint; (setsid sleep 600 &); sleep 600 & echo ready; sleep"


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 3), (signal.SIGKILL, -9), (None, 3)]
)
def test_however_it_ends_no_process_and_no_file_is_left(machine, number, status):
    script = f"{STUBBORN} {600 if number else 1}"
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child inherits an ignored one
    with machine.start("sh", "-c", script) as process:
        signal.signal(signal.SIGINT, earlier)
        if "ready" not in (line := process.stdout.readline()):
            pytest.skip(line)
        tree = psutil.Process(process.pid).children(recursive=True)
        if number:
            process.send_signal(number)
        process.communicate(timeout=60)  # until nobody holds the pipe
    assert process.returncode == status and len(tree) >= 4
    deadline = time.monotonic() + 30
    while machine.changes() or any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in tree):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_without_ptrace_writes_are_refused(make_machine):
    machine = make_machine("user,unshare,mount,ptrace")
    machine.plant("old")
    printed = machine.fit("sh", "-c", "echo new > old; rm old; chmod 600 old; echo new > new; mktemp")
    assert machine.changes() == set() and "will be refused" in printed and printed.count("Permission denied") == 3


def test_with_no_protection_the_script_starts_only_if_asked(make_machine):
    machine = make_machine("landlock,unshare,mount")
    assert "--keep /" in machine.fit("sh", "-c", "echo new > new") and machine.changes() == set()
    machine.fit("--keep", "/", "sh", "-c", "echo new > new")
    assert machine.changes() == {"new"}
