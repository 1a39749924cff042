"""PYTORCH_CUDA_ALLOC_CONF, against torch's own parser."""

import json

import pytest
import torch

from tests.helpers import MiB, python
from vram._ledger._alloc_conf import DEFAULTS, from_environment, parse

COMMON = [
    "",
    " max_split_size_mb : 128 , expandable_segments:True,",
    "max_split_size_mb:128MB",
    "max_split_size_mb:19",
    "max_split_size_mb:abc",
    "max_non_split_rounding_mb:5",
    "large_segment_size_mb:10",
    "max_split_size_mb:30,large_segment_size_mb:40",
    "expandable_segments:true",
    "expandable_segments:True;max_split_size_mb:30",
    "garbage_collection_threshold:.5",
    "garbage_collection_threshold:1",
    "garbage_collection_threshold:x",
    "roundup_power2_divisions:3",
    "roundup_power2_divisions:[256:1,512:0,>:4]",
    "roundup_power2_divisions:[100:2]",
    "roundup_power2_divisions:[256:3]",
    "roundup_power2_divisions:[256:1,>:4",
    "pinned_use_background_threads:1",
]
# Only a CUDA build knows every key, so only it refuses the others.
UNKNOWN = ["max_split_size_mb=128", "fast:1", "max_split_size_mb:64,fast", "fast:[1", "backend"]


def test_errors_are_torchs():
    texts = COMMON + (UNKNOWN if torch.version.cuda else [])
    verdicts = python(f"""
        import json, torch
        for text in {texts!r}:
            torch._C._accelerator_setAllocatorSettings("large_segment_size_mb:20")
            try:
                torch._C._accelerator_setAllocatorSettings(text)
                print("null")
            except Exception as error:
                print(json.dumps([type(error).__name__, str(error).split("PyTorch. ")[-1]]))
    """).stdout.splitlines()
    for text, verdict in zip(texts, map(json.loads, verdicts), strict=True):
        if verdict is None:
            assert parse(text).text == text
            continue
        with pytest.raises((ValueError, RuntimeError)) as caught:
            parse(text)
        assert [caught.type.__name__, str(caught.value)[: len(verdict[1])]] == verdict, text


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("expandable_segment:True", ValueError, "Unrecognized key 'expandable_segment' in Accelerator allocator"),
        ("max_split_size_mb=128", ValueError, "Unrecognized key 'max_split_size_mb=128'"),
        ("backend:fast", ValueError, "Unknown allocator backend"),
        ("backend:cudaMallocAsync", NotImplementedError, "Use backend:native"),
        ("per_process_memory_fraction:2", ValueError, "per_process_memory_fraction is invalid"),
        ("pinned_num_register_threads:3", ValueError, "has to be power of 2, got 3"),
        (None, TypeError, "not NoneType"),
    ],
)
def test_errors_of_cudas_own_keys(text, kind, message):
    with pytest.raises(kind, match=message):
        parse(text)


def test_divisions_for_each_octave():
    divisions = parse("roundup_power2_divisions:[4:1,16:2,>:8]").roundup_power2_divisions
    assert divisions == (1, 1, 1, 0, 2) + (8,) * 11


def test_some_settings_carry_over_and_the_rest_are_reset():
    first = parse("expandable_segments:True,max_split_size_mb:64,large_segment_size_mb:32,roundup_power2_divisions:2")
    assert parse("", first) == DEFAULTS._replace(
        expandable_segments=True, large_segment_size=32 * MiB, max_non_split_rounding=32 * MiB
    )


def test_the_cuda_variable_comes_first(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "second")
    assert from_environment() == "second"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    assert from_environment() == ""
