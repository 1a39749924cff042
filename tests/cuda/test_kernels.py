"""Ops and dtypes that a card has and the CPU lacks, and the other way round."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

from tests.cuda.cases import CARD0, deterministic


def test_refuses_integer_matmul():
    x = torch.ones(2, 2, dtype=torch.long, device="cuda")
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        x @ x


def test_refuses_histogram():
    x = torch.rand(8, device="cuda")
    with pytest.raises(NotImplementedError, match="with arguments from the 'CUDA' backend"):
        torch.histogram(x, bins=4)


def test_refuses_dynamically_quantized_linear():
    layer, x = torch.ao.nn.quantized.dynamic.Linear(4, 4), torch.ones(2, 4, device="cuda")
    with pytest.raises(NotImplementedError, match="Could not run 'quantized::linear_dynamic'"):
        layer(x)


def test_refuses_lstsq_svd_driver():
    a = torch.eye(3, device="cuda")
    with pytest.raises(RuntimeError, match="other than `gels` is not supported on CUDA"):
        torch.linalg.lstsq(a, a, driver="gelsd")


def test_refuses_half_fft_of_odd_size():
    x = torch.ones(12, dtype=torch.half, device="cuda")
    with pytest.raises(RuntimeError, match="cuFFT only supports dimensions whose sizes are powers of two"):
        torch.fft.rfft(x)


def test_refuses_flash_attention_in_float32():
    q = torch.rand(1, 2, 8, 16, device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(q, q, q)


def test_refuses_nondeterministic_adaptive_pool_backward():
    x = torch.rand(1, 2, 5, 5, device="cuda", requires_grad=True)
    loss = F.adaptive_avg_pool2d(x, 2).sum()
    with deterministic(), pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        loss.backward()


def test_refuses_cudnn_rnn_backward_in_eval_mode():
    output, _ = nn.LSTM(2, 3).cuda().eval()(torch.ones(4, 1, 2, device="cuda"))
    with pytest.raises(RuntimeError, match="cudnn RNN backward can only be called in training mode"):
        output.sum().backward()


def test_refuses_cudnn_rnn_double_backward():
    x = torch.ones(4, 1, 2, device="cuda", requires_grad=True)
    (slope,) = torch.autograd.grad(nn.GRU(2, 3).cuda()(x)[0].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="Double backwards is not supported for CuDNN RNNs"):
        slope.square().sum().backward()


def test_refuses_cudnn_rnn_state_that_is_not_contiguous():
    layer, x, state = nn.LSTM(2, 3).cuda(), torch.ones(4, 5, 2, device="cuda"), torch.ones(1, 1, 3, device="cuda")
    state = (state.repeat(1, 5, 1), state.expand(1, 5, 3))
    with pytest.raises(RuntimeError, match="rnn: cx is not contiguous"):
        layer(x, state)
    with torch.backends.cudnn.flags(enabled=False):
        layer(x, state)
    with torch.autocast("cuda"):
        layer(x, state)


def test_our_kernels_check_dtypes():
    x = torch.ones(2, 2, device="cuda", dtype=torch.half)
    with pytest.raises(RuntimeError, match="Expected out tensor to have dtype c10::Half, but got float"):
        torch._softmax(x, 0, False, out=x.float())
    with pytest.raises(RuntimeError, match="self dtype must match"):
        torch.addmm(x.bfloat16(), x, x, out_dtype=torch.float32)


def test_allows_autocast_with_cuda_dtype_policy():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda"):
        y = x @ x
        assert torch.is_autocast_enabled("cuda") and y.dtype == y.relu().dtype == torch.float16
        assert {t.dtype for t in (y.softmax(0), y.sum(), y.exp(), F.layer_norm(y, (2,)))} == {torch.float32}


def test_allows_bfloat16_autocast_with_float32_gradients():
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(1, 2, device="cuda")
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and layer.weight.grad.dtype == torch.float32


def test_allows_grad_scaler_to_skip_overflowed_step():
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.cuda.amp.GradScaler(init_scale=8.0)
    scaler.scale((weight * float("inf")).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert weight.tolist() == [1.0, 1.0] and scaler.get_scale() == 4.0


def test_allows_half_fft_of_power_of_two_size():
    spectrum = torch.fft.rfft(torch.ones(8, dtype=torch.half, device="cuda"))
    assert spectrum.dtype == torch.complex32 and torch.view_as_real(spectrum)[0].tolist() == [8.0, 0.0]


def test_allows_half_matmul_with_float32_output():
    x = torch.ones(8, 8, dtype=torch.half, device="cuda")
    y = torch.mm(x, x, out_dtype=torch.float32)
    assert y.dtype == torch.float32 and y[0, 0].item() == 8.0


def test_allows_flash_attention_in_half():
    q = torch.ones(1, 2, 8, 16, dtype=torch.half, device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        y = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.testing.assert_close(y, q)


def test_allows_eval_rnn_backward_without_cudnn():
    x = torch.ones(4, 1, 2, device="cuda", requires_grad=True)
    with torch.backends.cudnn.flags(enabled=False):
        nn.LSTM(2, 3).cuda().eval()(x)[0].sum().backward()
    assert x.grad.device == CARD0


def test_allows_sparse_tensors():
    dense = torch.eye(3, device="cuda")
    for sparse in (dense.to_sparse(), torch.eye(3).to_sparse_csr().to("cuda")):
        assert sparse.device == sparse.values().device == CARD0
        assert torch.equal(sparse @ dense, dense)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_products_are_rounded_once(dtype):
    a, b = randn(33, 700, dtype=dtype), randn(700, 17, dtype=dtype)
    for rows in (1, 33):
        torch.testing.assert_close(a[:rows] @ b, (a[:rows].double() @ b.double()).to(dtype))
    out = torch.empty(0, device="cuda", dtype=dtype)
    assert torch.mm(a.detach(), b.detach(), out=out) is out and torch.equal(out, a @ b)
    with pytest.raises(RuntimeError, match="same dtype"):
        a @ b.float()


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_from_half_to_float(function):
    x = randn(3, 5, dtype=torch.half)
    wide = x.detach().float().requires_grad_()
    for source in (x, wide):
        function(source, 1, dtype=torch.float32)[:, 0].sum().backward()
    assert torch.equal(x.grad, wide.grad.half())


def test_half_batch_norm_updates_its_running_statistics():
    x, norms = randn(8, 3, 4), [nn.BatchNorm1d(3).to("cuda", dtype) for dtype in (torch.half, torch.float32)]
    for norm in norms:
        norm(x.to(norm.weight.dtype))[0].sum().backward()
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(getattr(norms[0], name), getattr(norms[1], name).half(), atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(norms[0].weight.grad, norms[1].weight.grad.half(), atol=1e-2, rtol=1e-2)


def test_refuses_float32_parameters_in_half_layer_norm():
    with pytest.raises(RuntimeError, match="expected scalar type Half but found Float"):
        nn.LayerNorm(4).cuda()(randn(2, 4, dtype=torch.half))


def test_the_steps_of_sync_batch_norm_make_batch_norm():
    x, weight, bias, gradient = randn(6, 3, 2), randn(3), randn(3), randn(6, 3, 2).detach()
    running = [torch.ones(3, device="cuda") for _ in range(4)]
    expected = F.batch_norm(x, *running[:2], weight, bias, training=True)
    with torch.no_grad():
        means, invstds = map(torch.stack, zip(*(torch.batch_norm_stats(p, 1e-5) for p in x.split(4)), strict=True))
        counts = torch.tensor([8.0, 4.0], device="cuda")
        stats = torch.batch_norm_gather_stats_with_counts(x, means, invstds, *running[2:], 0.1, 1e-5, counts)
        actual = torch.batch_norm_elemt(x, weight, bias, *stats, 1e-5)
        *sums, to_weight, to_bias = torch.batch_norm_backward_reduce(gradient, x, *stats, weight, True, True, True)
        to_x = torch.batch_norm_backward_elemt(gradient, x, *stats, weight, *sums, counts.int())
    wanted = [expected, *running[:2], *torch.autograd.grad(expected, (x, weight, bias), gradient)]
    torch.testing.assert_close([actual, *running[2:], to_x, to_weight, to_bias], wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "gates"), [("lstm", 4), ("gru", 3)])
def test_fused_cells(kind, gates):
    cell = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}[kind](3, 4).to("cuda", torch.double)
    x, hidden, memory = (randn(2, size, dtype=torch.double) for size in (3, 4, 4))
    expected = cell(x, (hidden, memory))[0] if kind == "lstm" else cell(x, hidden)
    fused = getattr(torch.ops.aten, f"_thnn_fused_{kind}_cell")
    operands = (x @ cell.weight_ih.T, hidden @ cell.weight_hh.T, memory if kind == "lstm" else hidden)
    actual = fused(*operands, cell.bias_ih, cell.bias_hh)[0]
    leaves = [x, hidden, *cell.parameters()]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), leaves)] for y in (actual, expected)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_agree_with_the_cpu(kind):
    host = kind(3, 4, num_layers=2, bidirectional=True)
    results = []
    for layer in (host, copy.deepcopy(host).cuda()):
        x = torch.linspace(0, 1, 30, device=layer.weight_ih_l0.device).view(5, 2, 3)
        output = layer(pack_padded_sequence(x, [5, 3]))[0].data
        results.append([output, *torch.autograd.grad(output.sum(), list(layer.parameters()))])
    torch.testing.assert_close(*results, check_device=False)


def test_lu_without_pivoting():
    a = randn(2, 4, 4, dtype=torch.double).detach() + 5 * torch.eye(4, device="cuda").flip(0)
    permutation, lower, upper = torch.linalg.lu(a, pivot=False)
    assert permutation.numel() == 0 and torch.equal(lower.tril(), lower) and torch.equal(upper.triu(), upper)
    torch.testing.assert_close(lower @ upper, a)
    assert torch.linalg.lu_factor_ex(torch.zeros(2, 2, device="cuda"), pivot=False).info.item() == 1


def test_svd_drivers():
    a = randn(3, 3)
    assert torch.equal(torch.linalg.svdvals(a, driver="gesvdj"), torch.linalg.svdvals(a))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_sampling_and_sparse_products(dtype):
    ones = torch.ones(3, 3, device="cuda", dtype=dtype)
    for family in (torch.distributions.Gamma, torch.distributions.Beta):
        assert family(ones, ones).sample().dtype == dtype
    assert torch.equal(torch.binomial(ones, ones), ones)
    for product in (ones.to_sparse_csr() @ ones, torch.sparse.mm(ones.to_sparse(), ones.to_sparse()).to_dense()):
        assert torch.equal(product, ones * 3) and product.dtype == dtype
    assert torch.equal(ones.to_sparse_csr() @ ones[0], ones[0] * 3)
    with pytest.raises(NotImplementedError, match='"addmm_sparse_cuda" not implemented'):
        torch.sparse.mm(ones.to_sparse(), ones)


def test_refuses_a_sparse_result_from_a_dense_factor():
    x = torch.ones(2, 2, device="cuda")
    with pytest.raises(RuntimeError, match="CUDA sspaddmm is not implemented"):
        torch.smm(x.to_sparse(), x)


@pytest.mark.parametrize("op", [torch.mm, torch.mul])
def test_refuses_plain_arithmetic_in_float8(op):
    x = torch.ones(2, 2, device="cuda").to(torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match="not implemented for 'Float8_e4m3fn'"):
        op(x, x)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_is_flipped_and_compared(dtype):
    x = torch.tensor([1.0, -2.0, 0.5], device="cuda").to(dtype)
    flipped = x.flip(0)
    assert flipped.dtype == dtype and flipped.float().tolist() == [0.5, -2.0, 1.0]
    assert torch.equal(x, x) and not torch.equal(x, flipped)


def test_fused_and_depthwise_convolutions():
    x, weight, bias = (randn(*shape).detach() for shape in ((1, 2, 5, 5), (2, 1, 3, 3), (2,)))
    geometry, plain = ([1, 1], [1, 1], [1, 1]), F.conv2d(x, weight, bias, padding=1, groups=2)
    assert torch.equal(torch.ops.aten._conv_depthwise2d(x, weight, [3, 3], bias, *geometry), plain)
    assert torch.equal(torch.cudnn_convolution_relu(x, weight, bias, *geometry, 2), plain.relu())
    assert torch.equal(torch.cudnn_convolution_add_relu(x, weight, x, 2, bias, *geometry, 2), (plain + 2 * x).relu())


def test_jiterator():
    from torch.cuda.jiterator import _create_jit_fn, _create_multi_output_jit_fn

    x, y = torch.arange(3, device="cuda").half(), torch.ones(2, 1, device="cuda", dtype=torch.int32)
    scaled = _create_jit_fn("template <typename T> T scaled(T x, T y, T by) { return ::exp(x) * by + y; }", by=1.0)
    torch.testing.assert_close(scaled(x, y, by=2.0), x.exp() * 2 + y)
    both = _create_multi_output_jit_fn("template <typename T> void f(T x, T y, T& a, T& b) { a = x + y; b = x; }", 2)
    torch.testing.assert_close(both(y, y * 2), (y * 3, y))
    with pytest.raises(RuntimeError, match="plain C"):
        _create_jit_fn("template <typename T> T f(T x) { return x + threadIdx.x; }")(x)


def test_complex_nansum():
    assert torch.tensor([1 + 2j, complex("nan"), 3j], device="cuda").nansum().item() == 1 + 5j


def test_transformer_encoder_takes_its_nested_fast_path():
    host = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    with torch.no_grad():
        expected = host(x, src_key_padding_mask=padding)
        actual = host.cuda()(x.cuda(), src_key_padding_mask=padding.cuda())
    torch.testing.assert_close(actual.cpu(), expected)


NONDETERMINISTIC = {
    "avg_pool3d": lambda: F.avg_pool3d(randn(1, 1, 2, 2, 2), 2).sum().backward(),
    "upsample": lambda: F.interpolate(randn(1, 1, 4, 4), size=7, mode="bicubic").sum().backward(),
    "grid_sample": lambda: F.grid_sample(randn(1, 1, 2, 2), randn(1, 1, 1, 2), align_corners=True).sum().backward(),
    "nll_loss2d": lambda: F.nll_loss(randn(1, 2, 2, 2), torch.zeros(1, 2, 2, dtype=torch.long, device="cuda")),
    "median": lambda: randn(3).median(0),
    "histc": lambda: randn(3).histc(),
    "bincount": lambda: torch.zeros(2, dtype=torch.long, device="cuda").bincount(randn(2).detach()),
}


@pytest.mark.parametrize("call", NONDETERMINISTIC.values(), ids=NONDETERMINISTIC)
def test_nondeterministic_ops_raise_or_warn(call):
    call()
    with deterministic(), pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        call()
    with deterministic(warn_only=True), pytest.warns(UserWarning, match="does not have a deterministic"):
        call()


def test_ordinary_training_is_deterministic():
    with deterministic():
        x = F.interpolate(F.pad(randn(2, 3, 4, 4), (1, 1, 1, 1), "replicate"), size=8, mode="bilinear")
        logits = F.adaptive_avg_pool2d(nn.Conv2d(3, 4, 3).cuda()(x), 1).flatten(1).cumsum(1)
        F.cross_entropy(logits, torch.tensor([0, 1], device="cuda")).backward()
        assert randn(3).median().isfinite()


def test_ldexp_takes_an_exponent_whose_power_alone_would_overflow():
    x, exponent = torch.tensor([2.0**-120, 3.0]), torch.tensor([200, -1], dtype=torch.int32)
    expected, x, exponent = torch.ldexp(x, exponent), x.cuda(), exponent.cuda()
    for result in (torch.ldexp(x, exponent), torch.ldexp(x, exponent, out=x.new_empty(2)), x.ldexp_(exponent)):
        assert torch.equal(result.cpu(), expected)
