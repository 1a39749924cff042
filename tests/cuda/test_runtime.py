"""Memory, streams, events and compilers."""

import contextlib
import gc
import io
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.cuda.cases import CARD0, CARD1
from tests.helpers import python


def test_refuses_broadcast_larger_than_the_card():
    x = torch.ones(2**20, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        x[:, None] + x
    assert x.sum().item() == 2**20  # the card is still usable


def test_refuses_allocation_beyond_memory_fraction():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.1, 0)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            torch.empty(total // 4, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 0)


def test_refuses_elapsed_time_of_untimed_events():
    start, end = torch.cuda.Event(), torch.cuda.Event()
    start.record()
    end.record()
    torch.cuda.synchronize()
    with pytest.raises((ValueError, RuntimeError), match="enable_timing=True"):
        start.elapsed_time(end)


def test_refuses_item_in_sync_debug_mode():
    x = torch.ones(1, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
            x.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "call",
    [torch.linalg.svd, torch.linalg.eigh, torch.histc, torch.Tensor.to_sparse],
    ids=["svd", "eigh", "histc", "to_sparse"],
)
def test_refuses_ops_that_read_a_value_in_sync_debug_mode(call):
    x = torch.eye(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        x.histc(min=0, max=1)
        with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
            call(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_nccl_within_one_process():
    first, second = torch.ones(2, 2, device="cuda:0"), torch.arange(4.0, device="cuda:1")
    torch.cuda.nccl.all_reduce([first, second])
    assert first.flatten().tolist() == second.tolist() == [1, 2, 3, 4]
    for other, message in ((first, "unique devices"), (second[:1], "number of elements"), (second.half(), "dtype")):
        with pytest.raises(RuntimeError, match=message):
            torch.cuda.nccl.reduce([first, other])


def test_allows_timing_with_events():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    torch.ones(64, device="cuda").sum()
    end.record()
    end.synchronize()
    assert end.query() and start.elapsed_time(end) > 0


def test_allows_prefetch_on_side_stream():
    side, host = torch.cuda.Stream(), torch.ones(4).pin_memory()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        x = host.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    x.record_stream(torch.cuda.current_stream())
    assert side.device == CARD0 and x.sum().item() == 4.0


def test_allows_pinned_batches():
    (batch,) = next(iter(DataLoader(TensorDataset(torch.ones(4, 2)), batch_size=2, pin_memory=True)))
    assert batch.is_cpu and batch.is_pinned() and not torch.ones(2).is_pinned()


def test_allows_memory_accounting_per_card():
    gc.collect()
    torch.ones(1, device="cuda:1")
    torch.cuda.reset_peak_memory_stats(1)
    other, before = torch.cuda.memory_allocated(0), torch.cuda.memory_allocated(1)
    x = torch.empty(1000, device="cuda:1")
    view = x[10:]
    assert torch.cuda.memory_allocated(1) == before + 4096 and torch.cuda.memory_allocated(0) == other
    del x, view
    assert torch.cuda.memory_allocated(1) == before
    assert torch.cuda.memory_reserved(1) >= torch.cuda.max_memory_allocated(1) == before + 4096


def test_allows_data_parallel():
    layer, seen = nn.Linear(2, 1).cuda(), []
    layer.register_forward_pre_hook(lambda module, args: seen.append(str(args[0].device)))
    y = nn.DataParallel(layer)(torch.ones(4, 2))
    y.sum().backward()
    assert y.device == CARD0 and layer.bias.grad.item() == 4.0 and sorted(seen) == ["cuda:0", "cuda:1"]


def test_allows_jit_trace():
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(1, 2, device="cuda")
    torch.testing.assert_close(torch.jit.trace(layer, x)(x + 1), layer(x + 1))


def test_allows_torch_compile():

    def double_on_card(x):
        return x + torch.ones(2, device="cuda") if x.device.type == "cuda" else x

    y = torch.compile(double_on_card, backend="aot_eager", fullgraph=True)(torch.ones(2, device="cuda"))
    assert y.device == CARD0 and y.tolist() == [2.0, 2.0]


def test_streams():
    urgent, external = torch.cuda.Stream(1, priority=-1), torch.cuda.ExternalStream(0x1230000)
    assert (urgent.priority, urgent.device, torch.cuda.default_stream().cuda_stream) == (-1, CARD1, 0)
    assert urgent.__cuda_stream__() == (0, urgent.cuda_stream) and external.cuda_stream == 0x1230000
    with urgent:
        assert torch.cuda.current_stream() == urgent and torch.cuda.current_device() == 1
    assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1) and torch.cuda.current_device() == 0
    assert urgent.query() and urgent.record_event().query() and not torch.cuda.is_current_stream_capturing()


def test_backward_through_a_side_stream():
    x = torch.ones(2, device="cuda", requires_grad=True)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = (x * 3).sum()
    y.backward()
    assert x.grad.tolist() == [3, 3]


def test_refuses_elapsed_time_before_recording():
    with pytest.raises(ValueError, match="must be recorded"):
        torch.cuda.Event(enable_timing=True).elapsed_time(torch.cuda.Event(enable_timing=True))


@contextlib.contextmanager
def sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(0)


@pytest.mark.parametrize(
    "call", [lambda x: x.cpu(), lambda x: x.nonzero(), lambda x: x[x > 0], bool, lambda x: torch.ones(1).cuda()]
)
def test_synchronizing_ops_warn(call):
    x = torch.ones(1, device="cuda")
    with sync_debug_mode("warn"), pytest.warns(UserWarning, match="synchronizing CUDA operation"):
        call(x)


def test_a_training_step_does_not_synchronize():
    model, host = nn.Linear(2, 2).cuda(), torch.ones(1, 2).pin_memory()
    optimizer = torch.optim.Adam(model.parameters())
    with sync_debug_mode("error"):
        x = host.to("cuda", non_blocking=True)
        x[x > 5] = 0
        model(x).sum().backward()
        optimizer.step()
        assert x.to("cpu", non_blocking=True).is_pinned()


def test_registering_host_memory():
    x = torch.ones(100)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    assert x.is_pinned()
    with pytest.raises(torch.cuda.CudaError, match="already mapped"):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(x.data_ptr()))
    assert not x.is_pinned()


def test_torchscript_runs_saves_and_loads():
    @torch.jit.script
    def fusable(x):
        return (x * 2 + 1).tanh() + torch.ones(1, device="cuda")

    x = torch.ones(2, device="cuda")
    for _ in range(5):  # the fuser starts after a few calls
        assert torch.equal(fusable(x), (x * 2 + 1).tanh() + 1)
    file, layer = io.BytesIO(), nn.Linear(2, 2).cuda()
    torch.jit.save(torch.jit.script(layer), file)
    file.seek(0)
    assert torch.equal(torch.jit.load(file)(x), layer(x))


def test_profilers(tmp_path, capfd):
    from torch.profiler import ProfilerActivity, profile

    x = torch.ones(8, 8, device="cuda")
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    with profile(activities=activities, profile_memory=True) as profiler, torch.cuda.nvtx.range("product"):
        x @ x
    assert "aten::mm" in profiler.key_averages().table(sort_by="cuda_time_total")
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    with torch.autograd.profiler.profile(use_device="cuda") as legacy:
        x @ x
    assert "aten::mm" in [event.name for event in legacy.function_events]
    with torch.autograd.profiler.emit_nvtx():
        x @ x
    assert "Failed to record" not in capfd.readouterr().err


def test_compiling_an_optimizer_step():
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    weight.sum().backward()
    torch.compiler.reset()
    torch.compiler.cudagraph_mark_step_begin()
    torch.compile(torch.optim.Adam([weight], lr=0.1).step)()
    assert weight.tolist() == pytest.approx([0.9, 0.9], abs=1e-5)


def test_refuses_an_event_on_a_second_card():
    event = torch.cuda.current_stream(0).record_event()
    with pytest.raises(RuntimeError, match="does not match recording stream's device 1"):
        event.record(torch.cuda.current_stream(1))


def test_compile_trains_correctly_and_says_once_that_it_makes_no_triton():
    result = python("""
        import copy, torch
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True).cuda()
        twin = copy.deepcopy(layer)
        compiled = torch.compile(twin)
        for length in (4, 6):
            x = torch.randn(2, length, 16, device="cuda")
            for model in (layer, compiled):
                with torch.autocast("cuda"):
                    model(x)[..., 0].sum().backward()
        torch.testing.assert_close(twin.linear1.weight.grad, layer.linear1.weight.grad, atol=1e-2, rtol=1e-2)
        weight = torch.ones(3, device="cuda", requires_grad=True)
        torch.compile(lambda: (weight * weight).sum().backward())()
        assert weight.grad.tolist() == [2, 2, 2]
    """)
    assert "UserWarning" not in result.stderr
    assert result.stderr.count("--compile inductor") == 1 and "triton not found" not in result.stderr


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: torch.cuda.CUDAGraph().raw_cuda_graph(), "handles or dump of a CUDA graph"),
        (lambda: torch.cuda.MemPool(object()), "other CUDA allocators"),
        (torch.cuda.current_blas_handle, "cuBLAS"),
        (lambda: torch.cudnn_grid_sampler(*[torch.ones(1, 1, 2, 2, device="cuda")] * 2), "cudnn_grid_sampler"),
        (lambda: torch.quantize_per_tensor(torch.ones(1, device="cuda"), 1.0, 0, torch.qint8), "quantized"),
    ],
)
def test_what_cannot_work_is_named(call, name):
    with pytest.raises(NotImplementedError, match=name):
        call()


def test_no_kernel_of_torchs_cuda_build_is_left():
    left = [
        op
        for prefix in ("", "Sparse", "SparseCsr", "NestedTensor", "Quantized")
        for op in torch._C._dispatch_get_registrations_for_dispatch_key(f"{prefix}CUDA")
        if f"\n{prefix}CUDA: registered at /__w/" in torch._C._dispatch_dump(op)
    ]
    assert left == []


EXTENSION = """
#include <Python.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace c10::cuda { c10::DeviceIndex device_count_ensure_non_zero(); }

PyObject* launch(PyObject*, PyObject*) try {
  return PyLong_FromLong(c10::cuda::device_count_ensure_non_zero());
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}
PyMethodDef methods[] = {{"launch", launch, METH_NOARGS}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "compiled", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_compiled() { return PyModule_Create(&definition); }

at::Tensor on_card(const at::Tensor& x) { std::abort(); }
at::Tensor on_host(const at::Tensor& x) { return x.add(1); }
TORCH_LIBRARY(compiled, m) {
  m.def("both(Tensor x) -> Tensor").impl("both", c10::kCUDA, on_card).impl("both", c10::kCPU, on_host);
  m.def("card_only(Tensor x) -> Tensor").impl("card_only", c10::kCUDA, on_card);
}
TORCH_LIBRARY_IMPL(compiled, CUDA, m) { m.impl("defined_later", on_card); }
"""


def test_a_compiled_extensions_cuda_code_is_never_run(tmp_path, monkeypatch):
    folder = Path(torch.__file__).parent
    if not (folder / "lib/libc10_cuda.so").exists() or Path("/dev/nvidiactl").exists():
        pytest.skip("needs torch's CUDA build, and no driver")
    (tmp_path / "compiled.cpp").write_text(EXTENSION)
    includes = [f"-I{folder / 'include'}", f"-I{sysconfig.get_path('include')}", f"-L{folder / 'lib'}"]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-w", *includes, "compiled.cpp", "-o", "compiled.so"]
    subprocess.run([*command, "-lc10_cuda", "-ltorch_cpu", "-lc10"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    import compiled

    x = torch.ones(1, device="cuda")
    assert torch.ops.compiled.both(x).item() == 2
    with pytest.raises(NotImplementedError, match=r"vgpu\.implements\(torch\.ops\.compiled\.card_only"):
        torch.ops.compiled.card_only(x)
    with pytest.raises(NotImplementedError, match=r"CUDA extensions: compiled\.launch"):
        compiled.launch()
    torch.library.define("compiled::defined_later", "(Tensor x) -> Tensor")  # as torchao does
    with pytest.raises(NotImplementedError, match=r"vgpu\.implements\(torch\.ops\.compiled\.defined_later"):
        torch.ops.compiled.defined_later(x)
