import threading

import numpy as np
import pytest
import torch

import vgpu

aten = torch.ops.aten


def test_an_override_runs_until_it_is_removed(device):
    x, before, seen = torch.tensor([1.0, 2.0], device=device), torch._C._dispatch_dump("aten::add.Tensor"), []

    @vgpu.implements(aten.add.Tensor)
    def add(super_fn, a, b, *, alpha=1):
        seen.append((a.device, alpha))
        return super_fn(a, b, alpha=alpha) + 100  # this add is not ours again

    assert torch.add(x, x, alpha=2).tolist() == [103, 106]
    assert (x.cpu() + 1).tolist() == [2, 3] and seen == [(device, 2)] and add.__name__ == "add"
    add.remove()
    add.remove()
    assert (x + x).tolist() == [2, 4]
    assert torch._C._dispatch_dump("aten::add.Tensor") == before  # so the op pays nothing
    with add:
        assert (x + x).tolist() == [102, 104]
    with pytest.raises(ZeroDivisionError), vgpu.implements(aten.add.Tensor, lambda *_: 1 / 0):
        x + x
    assert (x + x).tolist() == [2, 4]


@pytest.mark.parametrize("dtype", [torch.half, torch.int8, torch.bool])
@pytest.mark.parametrize("number", [2, 2.5, True, 1j])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_numbers_keep_their_type_promotion(device, dtype, number):
    x = torch.ones((), dtype=dtype)
    with vgpu.implements(aten.mul.Tensor, lambda super_fn, *args: super_fn(*args)):
        result = x.to(device) * number
    assert result.dtype == (x * number).dtype and result.item() == (x * number).item()


def test_overrides_stack_and_leave_in_any_order(device):
    x = torch.ones(1, device=device)
    first = vgpu.implements(aten.neg.default, lambda super_fn, a: super_fn(a) * 10)
    with vgpu.implements("aten::neg", lambda super_fn, a: super_fn(a) + 1):
        assert x.neg().item() == -9
        first.remove()
        assert x.neg().item() == 0
    assert x.neg().item() == -1


def test_several_ops_and_other_threads(device):
    x, results = torch.ones(2, 2, device=device), []

    @vgpu.implements(aten.sum)
    @vgpu.implements([aten.sin.default, aten.cos.default])
    def doubled(super_fn, *args, **kwargs):
        return super_fn(*args, **kwargs) * 2

    with doubled:
        thread = threading.Thread(target=lambda: results.extend([x.sum(), x.sum(0)[0], (x * 0).cos()[0, 0]]))
        thread.start()
        thread.join()
    assert [result.item() for result in results] == [8, 4, 2] and (x * 0).cos().sum().item() == 4


def test_a_numpy_kernel_keeps_autograd(device):
    def multiply(super_fn, a, b):
        out = torch.empty_like(a)
        with vgpu.host_view(a) as left, vgpu.host_view(b) as right, vgpu.host_view(out) as product:
            np.multiply(left, right, out=product)
        calls.append(out)
        return out

    x, calls = torch.tensor([2.0, 3.0], device=device, requires_grad=True), []
    with vgpu.implements(aten.mul.Tensor, multiply):
        (y := x * x).sum().backward()
    assert y.tolist() == [4, 9] and x.grad.tolist() == [4, 6] and len(calls) == 3


@pytest.mark.parametrize("in_numpy", [False, True])
def test_a_composite_op_keeps_autograd(device, in_numpy):
    def linear(super_fn, x, weight):
        if not in_numpy:
            return super_fn(x, weight) + 1
        with vgpu.host_view(x) as left, vgpu.host_view(weight) as right:
            return left @ right.T + 1

    x, weight = torch.ones(3, 2, device=device), torch.ones(1, 2, device=device, requires_grad=True)
    with vgpu.implements(aten.linear.default, linear):
        (y := torch.nn.functional.linear(x, weight)).sum().backward()
        with torch.inference_mode():
            assert torch.nn.functional.linear(x, weight).tolist() == y.tolist() == [[3]] * 3
        traced = torch.compile(torch.nn.functional.linear, backend="eager")(x, weight)
    assert weight.grad.tolist() == [[3, 3]] and traced.tolist() == y.tolist()
    torch.nn.functional.linear(x, weight).sum().backward()
    assert weight.grad.tolist() == [[6, 6]]


def test_in_place_ops_and_results(device):
    def relu_(super_fn, tensor):
        with vgpu.host_view(tensor) as array:
            array[array < 0] = 9

    x = torch.tensor([-1.0, 1.0], device=device)
    with vgpu.implements(aten.relu_.default, relu_):
        assert x.relu_() is x and x.tolist() == [9, 1]
    with vgpu.implements(aten.exp.default, lambda _, tensor: tensor.cpu() * 2):
        assert x.exp().device == device and x.exp().tolist() == [18, 2]
    with vgpu.implements(aten.exp.default, lambda *_: None), pytest.raises(TypeError, match="returned None"):
        x.exp()
    for op in (aten._to_copy.default, aten.copy_.default, aten._local_scalar_dense.default, aten.view.default):
        with vgpu.implements(op, lambda super_fn, *args, **kwargs: super_fn(*args, **kwargs)):
            assert x.cpu().is_cpu and x.view(2, 1)[0].item() == 9


@pytest.mark.parametrize("target", [torch.ones, aten.ones.default])
def test_factories(facade, target):
    with vgpu.implements_factory(target, lambda super_fn, size, **options: super_fn(size, **options) * 7):
        made = torch.ones(2, dtype=torch.int32, device=facade.device())
        assert made.tolist() == facade.ones(2).tolist() == [7, 7] and made.dtype == torch.int32
        assert torch.ones(1).item() == 1
    assert facade.ones(1).item() == 1


def test_other_factories(device):
    for factory, argument in [(torch.arange, 3), (torch.randn, 3), (torch.empty, 3), (torch.eye, 3)]:
        with vgpu.implements_factory(factory, lambda super_fn, *args, **options: super_fn(*args, **options).fill_(5)):
            assert factory(argument, device=device).eq(5).all()
    x = torch.ones(2, device=device)
    with vgpu.implements_factory(torch.zeros_like, lambda _, like, **options: np.full(like.shape, 4, np.float32)):
        assert torch.zeros_like(x).device == device and torch.zeros_like(x).tolist() == [4, 4]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: vgpu.implements(torch.add), TypeError, "such as torch.ops.aten.add.Tensor"),
        (lambda: vgpu.implements("aten::nothing"), ValueError, "there is no op"),
        (lambda: vgpu.implements(aten.add.int), ValueError, "no kernel of its own"),
        (lambda: vgpu.implements(aten.add.Tensor)(3), TypeError, "must be a function"),
        (lambda: vgpu.implements_factory(torch.add), ValueError, "not a factory"),
        (lambda: vgpu.implements_factory(torch.tensor), ValueError, "_to_copy"),
        (lambda: vgpu.implements_factory(3), TypeError, "such as torch.ones"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_custom_ops_with_cpu_kernels(device):
    @torch.library.custom_op("extending::halves", mutates_args=["count"], device_types="cpu")
    def halves(x: torch.Tensor, count: torch.Tensor) -> list[torch.Tensor]:
        count.numpy()[...] += 1
        return [torch.from_numpy(part.copy()) for part in np.split(x.numpy(), 2)]

    @torch.library.custom_op("extending::cube", mutates_args=[], device_types="cpu")
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() ** 3)

    @torch.library.custom_op("extending::ramp", mutates_args=[], device_types="cpu")
    def ramp(length: int, device: torch.device) -> torch.Tensor:
        return torch.arange(length, device=device)

    def keep(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    cube.register_autograd(lambda ctx, gradient: 3 * ctx.saved_tensors[0] ** 2 * gradient, setup_context=keep)
    x, count = torch.tensor([1.0, 2.0], device=device), torch.zeros(1, device=device)
    assert [(part.device, part.item()) for part in halves(x, count)] == [(device, 1), (device, 2)] and count.item() == 1
    assert ramp(2, device).device == device and ramp(2, device).tolist() == [0, 1]
    with vgpu.implements(cube, lambda super_fn, x: super_fn(x) + 1):
        (y := cube(x.requires_grad_())).sum().backward()
    assert y.tolist() == [2, 9] and x.grad.tolist() == [3, 12] and cube(x).tolist() == [1, 8]


def test_an_op_without_a_cpu_kernel_shows_how_to_supply_one(device):
    with torch.library._scoped_library("extending_cuda", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        if device.type != "cuda":  # a card would run a Python kernel
            library.impl("twice", lambda x: x * 2, "CUDA")
        x, twice = torch.ones(1, device=device), torch.ops.extending_cuda.twice
        with pytest.raises(NotImplementedError, match=r"@vgpu\.implements\(.*twice") as raised:
            twice(x)
        names = {"torch": torch, "vgpu": vgpu}
        exec(str(raised.value).partition("\n\n")[2].replace("...", "return args[0] * 2"), names)
        with names["_"]:
            assert twice(x).item() == 2
        with pytest.raises(NotImplementedError):
            twice(x)
