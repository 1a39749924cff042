from collections.abc import Callable, Iterable
from types import FrameType

def install(
    judge_call: Callable[[int, str, list[tuple[str, str]], FrameType | None], object],
    watch_frame: Callable[[FrameType | None], None],
    probes: Iterable[str],
    host_only: Iterable[str],
    untouched: Iterable[str],
) -> None: ...
def hook_new_libraries() -> None: ...
def forbid_escape() -> None: ...
