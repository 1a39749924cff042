"""Allocator and library settings, host memory, and details of several cards. All are from reading torch's source."""

import pytest
import torch
import torch.cuda.comm
import torch.distributed as dist

from tests.cuda.cases import answer_on
from tests.helpers import MiB


def test_pinned_blocks_are_rounded_up_and_cached():
    def figures():
        stats = torch.cuda.host_memory_stats()
        return torch.tensor([stats[name] for name in ("active_bytes.current", "allocated_bytes.current")])

    torch.cuda.init(), torch._C._host_emptyCache()
    before, block = figures(), torch.empty(3_000_000, dtype=torch.uint8, pin_memory=True)
    assert (figures() - before).tolist() == [4 * MiB, 4 * MiB]
    del block
    assert (figures() - before).tolist() == [0, 4 * MiB] and torch.cuda.host_memory_stats()["host_alloc_time.count"]


def test_without_the_caching_allocator_nothing_is_counted_but_the_card_still_fills():
    source = """
        x = torch.empty(10 << 30, dtype=torch.uint8, device="cuda")
        try:
            torch.empty_like(x)
        except torch.AcceleratorError as error:
            answer = torch.cuda.memory_allocated(), str(error).splitlines()[0]
    """
    assert answer_on("t4", source, PYTORCH_NO_CUDA_MEMORY_CACHING="1") == [0, "CUDA error: out of memory"]


def test_settings_in_the_environment():
    source = """
        x = torch.ones(16, 16, device="cuda")
        torch.addmm(x[0], x, x)
        try:
            torch.empty(1 << 40, device="cuda")
        except torch.OutOfMemoryError as error:
            answer = torch.cuda.memory_stats()["requested_bytes.all.current"], "try setting" in str(error)
        answer += (torch.cuda.can_device_access_peer(0, 1),)
    """
    variables = {"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "0", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert answer_on("rtx4090", source, **variables) == [x_and_workspaces := 1024 + 8_519_680 + MiB, False, False]
    assert answer_on("a100", source) == [x_and_workspaces - MiB, True, True]


def test_tunable_op_is_off_and_stays_so():
    assert torch.cuda.tunable.tuning_is_enabled() and not torch.cuda.tunable.is_enabled()
    with pytest.raises(NotImplementedError, match="TunableOp"):
        torch.cuda.tunable.enable()


def test_data_parallel_keeps_channels_last():
    x = torch.randn(4, 3, 8, 8, device="cuda").contiguous(memory_format=torch.channels_last)
    y = torch.nn.DataParallel(torch.nn.Identity())(x)
    assert y.stride() == x.stride() and torch.equal(x, y)


@pytest.mark.parametrize("kind", [torch.cuda.Event, torch.Event])
def test_refuses_elapsed_time_across_cards(kind):
    events = [kind(enable_timing=True) for _ in range(2)]
    for index, event in enumerate(events):
        event.record(torch.cuda.current_stream(index))
    with pytest.raises(RuntimeError, match="invalid resource handle"):
        events[0].elapsed_time(events[1])


def test_error_codes_have_cudas_words():
    assert str(torch.cuda.CudaError(2)) == "out of memory (2)"


def test_the_profiler_sees_a_cards_memory():
    with torch.profiler.profile(profile_memory=True) as profile:
        kept = torch.ones(MiB, device="cuda")
    assert max(event.device_memory_usage for event in profile.key_averages()) >= kept.nbytes


@pytest.fixture
def lone_rank():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD._get_backend(torch.device("cuda"))
    dist.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.float8_e8m0fnu])
def test_nccl_has_no_type_for(lone_rank, dtype):
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.broadcast(torch.empty(4, dtype=dtype, device="cuda"), 0)


def test_nccls_nan_check(lone_rank):
    nans = torch.full((4,), torch.nan, device="cuda")
    dist.all_reduce(nans)
    lone_rank._set_enable_nan_check(True)
    dist.all_reduce(torch.ones(4, device="cuda"))
    with pytest.raises(RuntimeError, match="device-side assert"):
        dist.all_reduce(nans)
