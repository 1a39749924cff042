"""What `vgpu fit` asks of the script's processes, through their environment."""

import json
import os
from pathlib import Path
from typing import NamedTuple

_VARIABLE = "VGPU_FIT"


class Job(NamedTuple):
    folder: str  # for their reports, and their journal
    started: int  # by the clock that files are stamped with, in nanoseconds
    title: str
    steps: int | None
    compute: bool
    ranks: int
    progress: bool

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self._asdict())}

    @property
    def reports(self) -> Path:
        return Path(self.folder, "reports")


def current() -> Job:
    return Job(**json.loads(os.environ[_VARIABLE]))
