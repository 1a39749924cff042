import os
import resource
import subprocess
import sys
import textwrap
from pathlib import Path

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
ROOT = Path(__file__).parent.parent


def python(source, *, env=None, check=True, timeout=600):
    """Run a script in a fresh interpreter. It can import this module."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=ROOT,
        env={**os.environ, **(env or {})},
    )
    if check:
        assert result.returncode == 0, result.stdout + result.stderr
    return result


def vgpu_command(*arguments, cwd=ROOT, env=None, status=0, **options):
    """Run the `vgpu` command, and check its exit status."""
    command = [sys.executable, "-m", "vgpu", *map(str, arguments)]
    env = {**os.environ, **(env or {})}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=cwd, env=env, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def process_memory(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * KiB for line in lines if line.startswith(f"{field}:"))


def bytes_from_disk():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def spill_files(folder):
    """This process's open files in `folder`, which have no names there."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return [link for link in links if os.readlink(link).startswith(f"{folder}/")]


def drop_page_cache(files):
    """Writes the files out and forgets them, except for the pages that are mapped in."""
    for path in files:
        with open(path, "rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
