"""A kernel among the card's other work: streams, graphs, observers, spilling and `fit`."""

import pytest
import torch

from tests.cuda.extensions.common import kernel, warned, zeros
from tests.cuda.libraries.common import as_under_fit
from tests.helpers import MiB, vgpu_command
from vgpu._cuda import launches
from vgpu._cuda.device_code import launch

ADD = """
__global__ void k(const int* x, int* out, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) out[i] += x[i];
}
"""


@pytest.fixture(scope="module")
def add():
    return kernel(ADD)


def addresses(tensor):
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def test_observers_see_the_bytes_that_it_used(add):
    x, out = zeros(100), zeros(100)
    with launches.recorded() as seen:
        add(1, 32, x[10:], out, 50)
    assert [(each.name, set(each.reads), each.writes) for each in seen] == [
        ("k", {addresses(x[10:60]), addresses(out[:50])}, [addresses(out[:50])])
    ]


@pytest.mark.parametrize("is_on_the_current_stream", [True, False])
def test_a_launch_on_the_wrong_stream_is_a_race(add, is_on_the_current_stream):
    side, out = torch.cuda.Stream(), zeros(8)
    torch.cuda.synchronize()
    with warned() as texts, torch.cuda.stream(side):
        x = zeros(8) + 1
        add(1, 8, x, out, 8, stream=side if is_on_the_current_stream else torch.cuda.default_stream())
        torch.cuda.synchronize()
    assert [text.split(":")[0] for text in texts] == ["RaceWarning"] * (not is_on_the_current_stream)


def test_a_graph_captures_and_replays_it(add):
    x, total = zeros(8) + 1, zeros(8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add(1, 8, x * 2, total, 8)
    assert not total.any()
    graph.replay()
    x += 4
    graph.replay()
    assert total.tolist() == [12] * 8


def test_under_fit_only_a_launch_on_small_tensors_runs(add):
    with as_under_fit():
        ones, exact, tainted, large = (
            zeros(8) + 1,
            zeros(8),
            zeros(8),
            torch.empty(2**32, dtype=torch.int32, device="cuda"),
        )
        add(1, 8, ones, exact, 8)
        add(1, 8, large, tainted, 2**31 - 9)  # which would be out of bounds
        assert [launch.has_placeholders(each) for each in (ones, exact, tainted)] == [False, False, True]
        add(1, 8, tainted, exact, 8)
        assert launch.has_placeholders(exact) and exact.tolist() == [1] * 8


@pytest.mark.parametrize("options", [[], ["--no-kernel-check"]])
def test_operands_come_back_from_disk(options, tmp_path):
    code = f"""
import sys, torch
assert not any("_cuda.extensions" in name for name in sys.modules)
add = torch.cuda._compile_kernel({ADD!r}, "k")
tensors = [torch.full(({MiB},), i, dtype=torch.int32, device="cuda") for i in range(8)]
for x, out in zip(tensors, tensors[1:]):
    add((64, 1, 1), (256, 1, 1), [x, out, len(x)])
print([each.unique().tolist() for each in tensors])
"""
    result = vgpu_command("run", "--ram", "8MiB", "--spill-dir", tmp_path, *options, "-c", code)
    assert result.stdout.strip() == str([[i * (i + 1) // 2] for i in range(8)]) and "spilling" in result.stderr
