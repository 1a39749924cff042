"""Fused attention: values against the plain formula, the choice of kernel, and its memory."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from tests.helpers import python

pytestmark = pytest.mark.filterwarnings("ignore")

FLASH, EFFICIENT, CUDNN, MATH = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
)


def operands(dtype=torch.half, queries=150, keys=150, key_heads=4, width=16, value_width=None):
    torch.manual_seed(0)
    shapes = [(2, queries, 4, width), (2, keys, key_heads, width), (2, keys, key_heads, value_width or width)]
    return [torch.randn(shape, device="cuda", dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def attend(backend, inputs, **options):
    with sdpa_kernel(backend) if backend else contextlib.nullcontext():
        output = F.scaled_dot_product_attention(*inputs, **options)
    mask = options.get("attn_mask")
    leaves = [*inputs, *([mask] if type(mask) is torch.Tensor and mask.requires_grad else [])]
    return [output, *torch.autograd.grad(output.float().square().sum(), leaves)]


def bool_mask():
    mask = torch.rand(2, 1, 150, 150, device="cuda") > 0.5
    mask[0, 0, 3] = False  # a query that sees nothing
    return mask


CASES = {
    "flash": (FLASH, {}, dict),
    "flash causal, odd width": (FLASH, {"width": 12}, lambda: {"is_causal": True, "scale": 0.3}),
    "flash grouped": (FLASH, {"key_heads": 2, "dtype": torch.bfloat16}, lambda: {"enable_gqa": True}),
    "efficient float32 causal": (EFFICIENT, {"dtype": torch.float32, "keys": 70}, lambda: {"is_causal": True}),
    "efficient bool mask": (EFFICIENT, {}, lambda: {"attn_mask": bool_mask()}),
    "efficient wide values": (EFFICIENT, {"value_width": 24}, lambda: {"attn_mask": bool_mask()}),
    "efficient learned bias": (
        EFFICIENT,
        {"dtype": torch.float32},
        lambda: {"attn_mask": torch.randn(1, 4, 150, 150, device="cuda", requires_grad=True)},
    ),
    # Every query sees something: for cuDNN, torch 2.11 turns False into -65504 and not into -inf.
    "cudnn grouped mask": (CUDNN, {"key_heads": 1}, lambda: {"enable_gqa": True, "attn_mask": bool_mask()[1, 0]}),
}


@pytest.mark.parametrize(("backend", "shapes", "options"), CASES.values(), ids=CASES)
def test_values_and_gradients(backend, shapes, options):
    inputs, options = operands(**shapes), options()
    tolerance = {torch.float32: 1e-4, torch.half: 1e-2, torch.bfloat16: 1e-1}[inputs[0].dtype]
    actual, expected = attend(backend, inputs, **options), attend(MATH, inputs, **options)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "options", [dict, lambda: {"is_causal": True, "scale": 0.3}, lambda: {"attn_mask": bool_mask()}]
)
@torch.no_grad()
def test_float32_inference_takes_memory_for_its_output_only(options):
    inputs, options = [tensor.contiguous() for tensor in operands(torch.float32)], options()
    before = torch.cuda.memory_allocated()
    output = F.scaled_dot_product_attention(*inputs, **options)
    assert torch.cuda.memory_allocated() - before == output.nbytes and output.transpose(1, 2).is_contiguous()
    with sdpa_kernel(MATH):
        torch.testing.assert_close(output, F.scaled_dot_product_attention(*inputs, **options))


def test_the_same_call_follows_a_change_of_settings():
    inputs = operands()
    for backend, node in ((FLASH, "Flash"), (EFFICIENT, "Efficient"), (CUDNN, "Cudnn")):
        with sdpa_kernel([backend, *{FLASH, EFFICIENT, CUDNN} - {backend}], set_priority=True):
            assert node in F.scaled_dot_product_attention(*inputs).grad_fn.name()
    with sdpa_kernel(EFFICIENT):
        assert "Efficient" in F.scaled_dot_product_attention(*inputs).grad_fn.name()


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_causal_from_the_last_key(dtype):
    inputs = operands(dtype, queries=40)
    visible = torch.ones(40, 150, dtype=torch.bool, device="cuda").tril(110)
    actual = attend(None, inputs, attn_mask=causal_lower_right(40, 150))
    torch.testing.assert_close(actual, attend(MATH, inputs, attn_mask=visible), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_jagged_sequences(dtype):
    pieces = [torch.randn(length, 2, 8, device="cuda", dtype=dtype, requires_grad=True) for length in (3, 140, 7)]
    jagged = torch.nested.as_nested_tensor(pieces, layout=torch.jagged).transpose(1, 2)
    with sdpa_kernel([FLASH, EFFICIENT]):
        actual = F.scaled_dot_product_attention(jagged, jagged, jagged, is_causal=True).transpose(1, 2).values()
    each = [F.scaled_dot_product_attention(*[piece.transpose(0, 1)] * 3, is_causal=True) for piece in pieces]
    expected = torch.cat(each, 1).transpose(0, 1)
    results = ([y, *torch.autograd.grad(y.float().square().sum(), pieces)] for y in (actual, expected))
    torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)


def test_sliding_window():
    inputs = operands()
    flash = torch.ops.aten._flash_attention_forward
    output = flash(*(t.transpose(1, 2) for t in inputs), None, None, 150, 150, 0.0, True, False, window_size_left=9)[0]
    visible = torch.ones(150, 150, dtype=torch.bool, device="cuda").tril().triu(-9)
    actual = [output.transpose(1, 2), *torch.autograd.grad(output.float().square().sum(), inputs)]
    torch.testing.assert_close(actual, attend(MATH, inputs, attn_mask=visible), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(("backend", "dtype"), [(FLASH, torch.half), (EFFICIENT, torch.float32), (CUDNN, torch.half)])
def test_dropout_uses_one_mask_forward_and_backward(backend, dtype):
    query, key, _ = operands(dtype, keys=16)
    identity = torch.eye(16, device="cuda", dtype=dtype).expand(2, 4, 16, 16).clone().requires_grad_()
    actual = attend(backend, [query, key, identity], dropout_p=0.25)  # so the output is the weights that were kept
    kept = actual[0] != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    output = ((query @ key.mT / 4).softmax(-1) * kept / 0.75) @ identity
    expected = [output, *torch.autograd.grad(output.float().square().sum(), [query, key, identity])]
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)
    assert not torch.equal(attend(backend, [query, key, identity], dropout_p=0.25)[0], actual[0])


@pytest.mark.parametrize(
    ("shapes", "options", "expected"),
    [
        ({}, {}, FLASH),
        ({"dtype": torch.float32}, {}, EFFICIENT),
        ({"keys": 9}, {"is_causal": True}, EFFICIENT),
        ({"width": 264}, {}, EFFICIENT),
        ({"dtype": torch.float32, "width": 6}, {}, MATH),
        ({"dtype": torch.float64}, {}, MATH),
    ],
)
def test_choice(shapes, options, expected):
    assert torch._fused_sdp_choice(*operands(**shapes), **options) == expected.value


@pytest.mark.skipif(torch.__version__ < "2.14", reason="these rules came with torch 2.14")
def test_choice_with_one_key_head_an_odd_offset_or_fine_dropout():
    inputs = operands(key_heads=1)
    torch.testing.assert_close(attend(FLASH, inputs), attend(MATH, inputs), atol=5e-2, rtol=1e-2)
    shifted = [tensor[..., 1:9] for tensor in operands(torch.float32)]
    assert torch._fused_sdp_choice(*shifted) == MATH.value
    with sdpa_kernel([CUDNN, MATH], set_priority=True):
        assert [torch._fused_sdp_choice(*inputs, dropout_p=p) for p in (0.25, 0.1)] == [CUDNN.value, MATH.value]


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_refuses_fewer_values_than_keys(dtype):
    query, key, value = operands(dtype)
    with pytest.raises(RuntimeError, match="v must have shape"):
        F.scaled_dot_product_attention(query, key, value[:, :, :9])


def test_results_without_dropout_share_no_memory():
    def state():
        return torch._scaled_dot_product_flash_attention(*operands())[6:8]

    for tensor in state():
        tensor.view(torch.int64).fill_(7)
    assert not any(tensor.view(torch.int64).any() for tensor in state())


@pytest.mark.parametrize(("card", "half", "bfloat16"), [("t4", "EFFICIENT", "MATH"), ("h100", "CUDNN", "CUDNN")])
def test_choice_follows_the_card(card, half, bfloat16):
    result = python(f"""
        import vgpu
        vgpu.as_cuda({card!r})
        import torch
        for dtype in (torch.half, torch.bfloat16):
            q = torch.ones(1, 1, 8, 8, device="cuda", dtype=dtype)
            print(torch.nn.attention.SDPBackend(torch._fused_sdp_choice(q, q, q)).name.split("_")[0])
    """)
    assert result.stdout.split() == [half, bfloat16]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_memory_is_linear_on_the_card_and_in_the_pool(dropout):
    from vgpu import VGPUDevice

    x, pool = torch.randn(1, 4, 4096, 8, device="cuda", requires_grad=True), VGPUDevice().vram
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    pool.reset_peak_stats()
    before = torch.cuda.memory_allocated(), pool.stats()["resident"]
    F.scaled_dot_product_attention(x, x, x, dropout_p=dropout, is_causal=True).sum().backward()
    scores = 4 * 4096 * 4096 * 4
    assert torch.cuda.max_memory_allocated() - before[0] < scores / 16
    assert pool.stats()["peak_resident"] - before[1] < scores / 4


@pytest.mark.parametrize(("dtype", "step"), [(torch.float32, 4), (torch.bfloat16, 1)])
@pytest.mark.parametrize("overlapping", range(3))
def test_rows_that_overlap(dtype, step, overlapping):
    inputs = operands(dtype, queries=5, keys=5)
    inputs[overlapping] = (
        torch.randn(2, 4, 16 + 4 * step, device="cuda", dtype=dtype).requires_grad_().unfold(2, 16, step)
    )
    expected = attend(None, [tensor.contiguous() for tensor in inputs])
    tolerances = dict.fromkeys(("rtol", "atol"), 1e-4 if dtype == torch.float32 else 0.1)
    torch.testing.assert_close(attend(None, inputs), expected, **tolerances)
    with torch.no_grad():
        torch.testing.assert_close(F.scaled_dot_product_attention(*inputs), expected[0], **tolerances)
