"""The download and compiler caches, whose new files outlast a run. Their older files are protected like any others."""

import getpass
import os
import tempfile

from vgpu._sandbox.linux import is_inside
from vgpu.bridge._build import cache_folder

# Each of these variables names a folder that is a cache and nothing else.
_VARIABLES = """
    HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_XET_CACHE HF_ASSETS_CACHE HF_MODULES_CACHE TRANSFORMERS_CACHE TRITON_CACHE_DIR
    TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR
"""
# People also point HF_HOME and TORCH_HOME at a whole disk, and then only these entries are caches.
_ENTRIES = {"hub", "xet", "assets", "modules", "kernels", "token", "stored_tokens"}
# `Dataset.map` keeps its results here, and a real run would take up those that were never computed.
_RESULTS = "datasets"


class Caches:
    def __init__(self) -> None:
        given = os.environ.get
        usual = given("XDG_CACHE_HOME") or "~/.cache"
        homes = [
            _resolved(given("HF_HOME") or f"{usual}/huggingface"),
            _resolved(given("TORCH_HOME") or f"{usual}/torch"),
        ]
        folders = [
            *filter(None, map(given, _VARIABLES.split())),
            *(f"{home}/{name}" for home in homes for name in _ENTRIES),
            *(home for home in homes if not os.path.isdir(home) or set(os.listdir(home)) <= {*_ENTRIES, _RESULTS}),
            f"{given('TRITON_HOME') or '~'}/.triton",
            f"{usual}/torch_extensions",
            f"{tempfile.gettempdir()}/torchinductor_{_user_name()}",
            str(cache_folder()),
        ]
        self._folders = [folder for folder in map(_resolved, folders) if not is_inside(os.getcwd(), folder)]
        self._results = [_resolved(given("HF_DATASETS_CACHE") or f"{homes[0]}/{_RESULTS}")]

    def __contains__(self, path: str) -> bool:
        if os.path.basename(path) == "lock":  # of a build that was stopped. Torch would wait for it for ever.
            return False
        inside = [any(is_inside(path, folder) for folder in folders) for folders in (self._folders, self._results)]
        return inside == [True, False]


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _user_name() -> str:
    """As Inductor names its cache."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
