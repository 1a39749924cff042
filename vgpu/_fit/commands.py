"""Stands in for rm, mv, cp and ln on the script's PATH. Each runs without the operands that the guard protects."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from vgpu._fit import files
from vgpu._fit.job import Job


def install(job: Job) -> dict[str, str]:
    """Returns the change to the script's environment."""
    folder = Path(job.folder, "commands")
    folder.mkdir()
    needed = job.environment() | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    settings = [f"{name}={value}" for name, value in needed.items()]  # a script may pass on only PATH
    for name in ("rm", "mv", "cp", "ln"):
        if (real := shutil.which(name)) and (env := shutil.which("env")):
            line = shlex.join([env, *settings, sys.executable, __file__, os.path.abspath(real)])
            (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {line} "$@"\n'))
            (folder / name).chmod(0o700)
    return {"PATH": os.pathsep.join([str(folder), *os.get_exec_path()])}


def _parse(words: list[str]) -> tuple[str, str | None, list[int]]:
    """The letters of the short options, the folder given with -t, and where the operands are."""
    letters, folder, operands = "", None, list[int]()
    long = {"--no-target-directory": "T", "--no-dereference": "n", "--symbolic": "s"}
    numbered = iter(enumerate(words))
    for position, word in numbered:
        if word == "--":
            operands += (later for later, _ in numbered)
        elif word.startswith("--target-directory="):
            folder = word.partition("=")[2]
        elif word.startswith("--") and word != "--target-directory":
            letters += long.get(word, "")
        elif word.startswith("-") and word != "-":
            before, has_folder, value = ("-t" if word.startswith("--") else word).partition("t")
            letters += before
            if has_folder:
                folder = value or next(numbered, (0, None))[1]
        else:
            operands.append(position)
    return letters, folder, operands


def _permitted(guard: files.Files, name: str, words: list[str]) -> list[str] | None:
    """None if nothing is left to do."""
    letters, folder, sources = _parse(words)
    if name != "rm" and folder is None and len(sources) < 2:
        folder = "."
    last = words[sources.pop()] if name != "rm" and folder is None else folder

    def is_refused(source: str) -> bool:
        if last is None:
            return guard.keeps(source)
        replaces_link = name == "ln" and "n" in letters and os.path.islink(last)
        is_inside = os.path.isdir(last) and "T" not in letters and not replaces_link
        target = os.path.join(last, os.path.basename(source.rstrip("/"))) if is_inside else last
        if (name == "mv" and guard.keeps(source)) or guard.keeps(target):
            return True
        is_symlink = name == "ln" and "s" in letters
        base = os.path.dirname(target) if is_symlink and "r" not in letters else ""
        guard.follow(os.path.join(base, source), target, is_symlink=is_symlink)
        return False

    refused = [position for position in sources if is_refused(words[position])]
    return None if refused and refused == sources else [word for i, word in enumerate(words) if i not in refused]


if __name__ == "__main__":
    program = sys.argv[1]
    if (rest := _permitted(files.install(), os.path.basename(program), sys.argv[2:])) is not None:
        os.execv(program, [os.path.basename(program), *rest])
