"""Reads the text of PYTORCH_CUDA_ALLOC_CONF as torch does, with torch's errors."""

import os
import re
from typing import Any, NamedTuple

MiB = 1 << 20
OCTAVES = 16
_LARGEST = 2**64 - 1
_FORMAT = "Write settings as key:value,key:value."
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")

# Checked, but they change no figure: they concern threads, locks, graph capture or how memory is pinned.
_IDLE_FLAGS = (
    "graph_capture_record_stream_reuse",
    "pinned_free_catch_all",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
)


class Settings(NamedTuple):
    text: str = ""
    expandable_segments: bool = False
    large_segment_size: int = 20 * MiB
    max_split_size: int | None = None
    max_non_split_rounding: int = 20 * MiB
    garbage_collection_threshold: float = 0.0
    roundup_power2_divisions: tuple[int, ...] = (0,) * OCTAVES  # for each octave from 1 MiB
    per_process_memory_fraction: float = 1.0
    throw_on_cudamalloc_oom: bool = False
    pinned_max_round_threshold: int = _LARGEST
    pinned_max_cached_size: int = _LARGEST

    def for_snapshot(self) -> dict[str, Any]:
        return {
            "PYTORCH_CUDA_ALLOC_CONF": self.text,
            "max_split_size": -1 if self.max_split_size is None else self.max_split_size,
            "garbage_collection_threshold": self.garbage_collection_threshold,
            "expandable_segments": self.expandable_segments,
            "roundup_power2_divisions": {str(1 << i): n for i, n in enumerate(self.roundup_power2_divisions)},
        }


DEFAULTS = Settings()


def from_environment() -> str:
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), "")


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def _integer(token: str) -> int:
    """Like C++'s stoull, which reads "128MB" as 128 and wraps negative numbers."""
    digits = re.match(r"[+-]?[0-9]+", token)
    if not digits or len(digits[0]) > 64 or abs(int(digits[0])) > _LARGEST:
        raise ValueError(f"stoull: expected a whole number in the allocator settings, but got {token!r}")
    return int(digits[0]) & _LARGEST


class _Tokens:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens: list[str] = re.findall(r"[,:\[\]]|[^,:\[\]]+", re.sub(r"\s", "", text))
        self.index = -1

    def more(self) -> bool:
        return self.index + 1 < len(self.tokens)

    def take(self) -> str:
        if not self.more():
            raise RuntimeError(
                f"Index out of bounds in ConfigTokenizer: the allocator settings {self.text!r} end too soon. {_FORMAT}"
            )
        self.index += 1
        return self.tokens[self.index]

    def value(self) -> str:
        self.take()  # torch takes any token for the colon, and for the comma
        return self.take()

    def fraction(self) -> float:
        token = self.value()
        if number := re.match(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|nan)", token, re.IGNORECASE):
            return float(number[0])
        raise ValueError(f"stod: expected a number in the allocator settings, but got {token!r}")

    def flag(self) -> bool:
        token = self.value()
        complaint = f"Expected 'True' or 'False' at index {self.index} in ConfigTokenizer but got '{token}'"
        _require(token in ("True", "False"), complaint)
        return token == "True"

    def megabytes(self, least: int, complaint: str) -> int:
        number = _integer(self.value())
        _require(number >= least, f"CachingAllocator option {complaint}")
        return min(number, _LARGEST // 4 // MiB) * MiB


def _large_segment_size(text: str, size: int) -> int:
    tokens = _Tokens(text)
    while tokens.more():
        if tokens.take() == "large_segment_size_mb":
            size = tokens.megabytes(11, "large_segment_size_mb must be > 10 MB")
    return size


def _divisions(tokens: _Tokens, earlier: tuple[int, ...]) -> tuple[int, ...]:
    if (token := tokens.value()) != "[":
        _require(_is_power_of_two(_integer(token)), "For roundups, the divisions has to be power of 2 ")
        return (_integer(token),) * OCTAVES
    divisions = list(earlier)
    last: int | None = None
    while (boundary := tokens.take()) != "]":
        count = _integer(tokens.value())
        _require(count.bit_count() <= 1, "For roundups, the divisions has to be power of 2 or 0 to disable roundup ")
        if boundary == ">":
            octaves = range((last or 0) + 1, OCTAVES)
        else:
            _require(_is_power_of_two(_integer(boundary)), "For roundups, the intervals have to be power of 2 ")
            octave = min(_integer(boundary).bit_length() - 1, OCTAVES - 1)
            octaves, last = range(0 if last is None else octave, octave + 1), octave
        for i in octaves:
            divisions[i] = count
        if tokens.take() == "]":
            break
    return tuple(divisions)


def _check_idle(key: str, tokens: _Tokens) -> None:
    if key in _IDLE_FLAGS:
        tokens.flag()
    elif key == "large_segment_size_mb":
        _integer(tokens.value())
    elif key == "pinned_reserve_segment_size_mb":
        _require(_integer(tokens.value()), "Pinned reserve segment size has to be greater than 0")
    elif key == "pinned_num_register_threads":
        count = _integer(tokens.value())
        _require(_is_power_of_two(count), f"Number of register threads has to be power of 2, got {count}")
        _require(count <= 128, f"Number of register threads should be less than or equal to 128, got {count}")
    elif key == "backend":
        backend = tokens.value()
        if backend == "cudaMallocAsync":
            raise NotImplementedError(
                "backend:cudaMallocAsync is not supported: that allocator is inside NVIDIA's driver, and its figures "
                "cannot be reproduced. Use backend:native."
            )
        _require(backend == "native", "Unknown allocator backend, options are native and cudaMallocAsync")
    else:
        raise ValueError(f"Unrecognized key '{key}' in Accelerator allocator config. {_FORMAT}")


def parse(text: str, earlier: Settings = DEFAULTS) -> Settings:
    """The settings once `text` is applied. As in torch, some go back to their defaults and the rest carry over."""
    if not isinstance(text, str):
        raise TypeError(f"allocator settings are text, such as 'expandable_segments:True', not {type(text).__name__}")
    segment = _large_segment_size(text, earlier.large_segment_size)
    too_small = f"too small, must be >= {segment // MiB}"
    new: dict[str, Any] = {
        "text": text,
        "large_segment_size": segment,
        "max_split_size": None,
        "max_non_split_rounding": segment,
        "garbage_collection_threshold": 0.0,
        "roundup_power2_divisions": DEFAULTS.roundup_power2_divisions,
    }
    tokens = _Tokens(text)
    while tokens.more():
        match key := tokens.take():
            case "expandable_segments" | "throw_on_cudamalloc_oom":
                new[key] = tokens.flag()
            case "max_split_size_mb":
                new["max_split_size"] = tokens.megabytes(segment // MiB, f"{key} {too_small}")
            case "max_non_split_rounding_mb":
                new["max_non_split_rounding"] = tokens.megabytes(segment // MiB, f"{key} {too_small}")
            case "pinned_max_round_threshold_mb" | "pinned_max_cached_size_mb":
                new[key.removesuffix("_mb")] = min(_integer(tokens.value()) * MiB, _LARGEST)
            case "garbage_collection_threshold":
                new[key] = tokens.fraction()
                _require(0 < new[key] < 1, "garbage_collect_threshold is invalid, set it in (0.0, 1.0)")
            case "per_process_memory_fraction":
                new[key] = tokens.fraction()
                _require(0 <= new[key] <= 1, f"{key} is invalid, set it in [0.0, 1.0]")
            case "roundup_power2_divisions":
                new[key] = _divisions(tokens, new[key])
            case _:
                _check_idle(key, tokens)
        if tokens.more():
            tokens.take()
    return earlier._replace(**new)
