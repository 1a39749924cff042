import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.device.compare import assert_identical, gradients
from tests.helpers import python


def test_backward_from_any_thread_after_a_cpu_backward():
    python("""
        import threading, torch, vgpu
        torch.ones(1, requires_grad=True).sum().backward()
        x = vgpu.VGPUDevice(device_index=1).ones(2, requires_grad=True)
        y, weights = x * 3, torch.ones_like(x)
        thread = threading.Thread(target=y.backward, args=(weights,))  # its first op of any kind
        thread.start()
        thread.join()
        assert x.grad.tolist() == [3, 3]
        scripted = torch.jit.CompilationUnit("def f(x):\\n    (x * 2).sum().backward()\\n").f  # starts in C++
        scripted(x)
        assert x.grad.tolist() == [5, 5]
    """)


@pytest.mark.slow
def test_scripts_that_end_right_after_backward_exit_cleanly():
    """Each child is forked after the slow import and before any use, and goes through a whole Python exit."""
    python("""
        import os, sys, torch, vgpu
        vgpu.init_vgpu_backend()
        for _ in range(25):
            if os.fork() == 0:
                x = vgpu.VGPUDevice().randn(8, 8, requires_grad=True)
                (x @ x).sum().backward()
                sys.exit()
            assert os.wait()[1] == 0
    """)


def test_backward_runs_on_the_calling_thread(vgpu):
    def work(factor):
        x, threads = vgpu.ones(3, requires_grad=True), []
        x.register_hook(lambda _: threads.append(threading.get_ident()))
        (x * factor).sum().backward()
        return x.grad.tolist(), threads == [threading.get_ident()]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == [([factor] * 3, True) for factor in range(20)]


def test_a_graph_across_devices(vgpu, second):
    x = torch.ones(2, requires_grad=True)
    ((x * 2).to("vgpu:0") * 3).to("vgpu:1").square().cpu().sum().backward()
    assert x.grad.tolist() == [72, 72]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(any_vgpu, reentrant):
    layers, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).vgpu(), any_vgpu.ones(4, 8, requires_grad=True)

    def gradient(forward):
        torch.manual_seed(0)
        x.grad = None
        forward(x).sum().backward()
        return x.grad

    assert_identical(gradient(lambda x: checkpoint(layers, x, use_reentrant=reentrant)), gradient(layers))


def test_higher_order_forward_mode_and_vmap(any_vgpu):
    def derivatives(x):
        def f(x):
            return (x.sgn() * x.sin() * x).sum()

        return torch.func.hessian(f)(x), torch.autograd.functional.hessian(f, x), torch.vmap(f)(x)

    x = torch.randn(3, 2)
    assert_identical(derivatives(x.vgpu()), derivatives(x))


def test_version_counters_and_inference_mode(vgpu):
    y = vgpu.ones(2, requires_grad=True).exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with torch.inference_mode():
        inferred = (y + 1).mul_(2)
    assert inferred.is_inference() and not (inferred + 1).is_inference() and (y + 1)._version == 0


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("channels_last", ["input", "weight"])
def test_compiled_channels_last_convolutions(vgpu, dimensions, channels_last):
    convolution, layout = {2: (nn.Conv2d, torch.channels_last), 3: (nn.Conv3d, torch.channels_last_3d)}[dimensions]
    model = nn.Sequential(convolution(4, 4, 3), nn.Tanh(), convolution(4, 4, 3), nn.Flatten()).vgpu()
    x = vgpu.randn(2, 4, *[7] * dimensions)
    if channels_last == "input":
        x = x.to(memory_format=layout)
    else:
        model.to(memory_format=layout)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", dynamic=False)
    eager, traced = (gradients(f(x), list(model.parameters())) for f in (model, compiled))
    torch.testing.assert_close(traced, eager, rtol=1e-3, atol=1e-3)
