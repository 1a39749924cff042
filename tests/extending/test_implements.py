import threading
import weakref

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
        with add:
            pass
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


def test_each_operand_of_a_composite_op_gets_its_gradient(device):
    def linear(super_fn, x, weight, bias):
        with vgpu.host_view(x) as left, vgpu.host_view(weight) as right:
            return torch.tensor(left @ right.T, device=device) + 3 * bias

    layer, x = torch.nn.Linear(2, 1, device=device), torch.tensor([1.0, 2.0], device=device)
    with vgpu.implements(aten.linear.default, linear):
        layer(x).sum().backward()
    assert layer.weight.grad.tolist() == [[1, 2]] and layer.bias.grad.tolist() == [3]
    with vgpu.implements(aten.view_as.default, lambda super_fn, *args: super_fn(*args) * 2):
        assert torch.autograd.grad(layer.bias.view_as(layer.bias).sum(), layer.bias)[0].tolist() == [2]


def test_finding_a_gradient_has_no_side_effects(device):
    hidden = torch.no_grad()(lambda super_fn, *args, **kwargs: super_fn(*args, **kwargs))
    x, norm = torch.tensor([[1.0], [3.0]], device=device, requires_grad=True), torch.nn.BatchNorm1d(1, momentum=0.5)
    with vgpu.implements([aten.batch_norm, aten.dropout, aten.scaled_dot_product_attention], hidden):
        norm.to(device)(x).sum().backward()
        assert norm.running_mean.item() == 1 and norm.bias.grad.item() == 2
        heads = x.expand(1, 1, 2, 8).contiguous()
        assert torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).requires_grad
        with pytest.raises(RuntimeError, match="which is random"):  # the gradient would be another mask's
            torch.nn.functional.dropout(x)


def test_values_returned_for_a_written_operand_are_stored(device):
    x, out = torch.tensor([1.0, 2.0], device=device), torch.empty(0, device=device)
    with vgpu.implements(aten.mul_.Tensor, lambda _, a, b: a * b + 100):
        assert x.mul_(2) is x and x.tolist() == [102, 104]
    with vgpu.implements(aten.add.out, lambda *_, out: np.array([5, 6], np.float32)):
        assert torch.add(x, x, out=out) is out and out.tolist() == [5, 6]
    with vgpu.implements(aten.neg_.default, lambda *_: True), pytest.raises(TypeError, match="values or None"):
        x.neg_()


def test_a_result_shares_no_memory_with_an_operand(device):
    x, sparse = torch.ones(1, device=device, requires_grad=True), torch.ones(1, device=device).to_sparse()
    with vgpu.implements(aten.abs.default, lambda _, a: a):
        x.abs().add_(1)
    assert x.is_leaf and x.item() == 1
    with vgpu.implements(aten._to_sparse.default, lambda *_: sparse * 3):
        assert x.detach().to_sparse().to_dense().item() == 3
    with vgpu.implements(aten.t.default, lambda _, a: a.view(-1)):
        assert x.t().data_ptr() == x.data_ptr()


def test_numpys_scalars_and_large_numbers(device):
    x = torch.tensor([1.0, 5.0], device=device)
    with vgpu.implements(aten.max.dim, lambda *_: (np.float32(7), np.int64(1))):
        assert [(result.device, result.item()) for result in x.max(0)] == [(device, 7), (device, 1)]
    with vgpu.implements(aten._local_scalar_dense.default, lambda *_: np.float32(2)):
        assert x[0].item() == 2
    with vgpu.implements(aten.mul.Tensor, lambda super_fn, *args: super_fn(*args)):
        assert (x * (1 << 63))[0].item() == 2.0**63


def test_removal_lets_go_of_the_kernel_and_super_fns_results_are_not_held(device):
    def kernel(super_fn, a):
        first = weakref.ref(super_fn(a))
        assert first() is None
        return super_fn(a) * 2

    with vgpu.implements(aten.neg.default, kernel):
        assert torch.ones(1, device=device).neg().item() == -2
    removed = weakref.ref(kernel)
    del kernel
    assert removed() is None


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
    with vgpu.implements(aten._to_copy.default, lambda *_, **options: torch.ones(1)):
        moved = x.double()  # moving the result takes the same op
    assert moved.device == device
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
