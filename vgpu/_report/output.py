"""The options that choose how a command shows its report."""

import argparse
import os
import sys
from pathlib import Path

from vgpu._report import page, text
from vgpu._report.report import BAD_INPUT, Report
from vgpu._report.wording import printable


def _page_path(name: str) -> Path:
    path = Path(name).absolute()  # a script may change folder
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{name!r} is not a file in an existing folder")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON, and nothing else")
    parser.add_argument("--html", metavar="FILE", type=_page_path, help="also write it as a page, with a chart")


def refuse(complaint: str) -> int:
    print(f"vgpu: error: {printable(complaint)}", file=sys.stderr)
    return BAD_INPUT


def show(report: Report, arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    shown, encoding = report.to_json() if arguments.json else text.render(report), sys.stdout.encoding or "utf-8"
    try:
        print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # the reader has seen enough, and the status must still be the verdict
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if arguments.html:
        try:
            arguments.html.write_text(page.render(report), encoding="utf-8")
        except OSError as error:
            return refuse(f"cannot write {arguments.html}: {error.strerror}.")
    return report.exit_status
