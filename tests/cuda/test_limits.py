"""Calls that the CPU takes and a card's kernels cannot, each beside one that is just within the limit.

They are from torch's source and the texts in its CUDA wheel. None was run on a real card.
"""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda.cases import answer_on, deterministic

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, device="cuda", dtype=dtype)


def attend(backend, x, **options):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(x, x, x, **options)


def scattered(dims):
    return ones(64, dtype=torch.uint8).as_strided([2] * dims, [1] * dims)


def shrink(size, mode):
    return F.interpolate(ones(1, 1, size, size), (2, 2), mode=mode, antialias=True)


def with_bias(columns):
    x = ones(1, 1, columns, 8)
    return torch._scaled_dot_product_efficient_attention(x, x, x, ones(1, 1, columns, columns), False)


CASES = {
    "flash_batch": (lambda n: attend(FLASH, ones(n, 1, 2, 8, dtype=torch.half)), 65535, 65536, "invalid argument"),
    "flash_heads": (lambda n: attend(FLASH, ones(1, n, 2, 8, dtype=torch.half)), 65535, 65536, "invalid argument"),
    "efficient_heads": (lambda n: attend(EFFICIENT, ones(1, n, 2, 4)), 65535, 65536, "invalid argument"),
    "efficient_dropout": (lambda p: attend(EFFICIENT, ones(65536, 1, 2, 4), dropout_p=p), 0, 0.5, "valid seed"),
    "rows": (lambda n: attend(EFFICIENT, ones(1, 2, 16, n)[..., :64]), 68, 66, r"query is not .* \(strideM\)"),
    "heads": (lambda n: attend(EFFICIENT, ones(1, 2, 2, n)[..., :8].transpose(1, 2)), 12, 10, "no kernel found"),
    "bias": (with_bias, 8, 7, r"attn_bias is not correctly aligned \(strideM\)"),
    "bilinear": (lambda n: shrink(n, "bilinear"), 188, 190, "Too much shared memory required: 49660 vs 49152"),
    "bicubic": (lambda n: shrink(n, "bicubic"), 94, 96, "Too much shared memory"),
    "copy": (lambda n: scattered(n).contiguous(), 25, 26, r"too many \(>25\) dims"),
    "merged": (lambda x: x().neg(), lambda: ones(*[1] * 30), lambda: scattered(26), r"too many \(>25\) dims"),
    "nonzero": (lambda n: ones(*[1] * n).nonzero(), 25, 26, "more than 25 dimensions"),
    "topk": (lambda n: ones(*[1] * n).topk(1), 25, 26, "too many dimensions"),
    "sort": (lambda n: ones(1).expand(n).sort(), 9, 2**31, "more than INT_MAX elements"),
    "pad": (lambda n: F.pad(ones(1).expand(n, 2, 2), [1] * 4, "reflect"), 9, 2**29, "32-bit index math"),
}


@pytest.mark.parametrize(("call", "within", "beyond", "text"), CASES.values(), ids=CASES)
def test_limit(call, within, beyond, text):
    call(within)
    with pytest.raises(RuntimeError, match=text):
        call(beyond)


def test_a_mask_of_odd_length_is_padded_for_the_kernel():
    x = ones(2, 2, 7, 8)
    torch.testing.assert_close(attend(EFFICIENT, x, attn_mask=ones(2, 1, 7, 7, dtype=torch.bool)), x)


def test_max_pool3d_has_no_deterministic_backward():
    total = F.max_pool3d(ones(1, 1, 4, 4, 4).requires_grad_(), 2).sum()
    with deterministic(), pytest.raises(RuntimeError, match="max_pool3d_with_indices_backward_cuda"):
        total.backward()


@pytest.mark.parametrize("backend", [FLASH, EFFICIENT])
@pytest.mark.parametrize("warn_only", [False, True])
def test_attention_is_deterministic_unless_that_is_only_a_wish(backend, warn_only):
    torch.set_warn_always(True)
    with deterministic(warn_only=warn_only), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        attend(backend, ones(1, 2, 16, 64, dtype=torch.half).requires_grad_()).sum().backward()
    torch.set_warn_always(False)
    assert any("non-deterministic" in str(each.message) for each in caught) == warn_only


def test_float8_products():
    source = """
        def outcome(inner=16, bias=None, out_dtype=torch.bfloat16):
            x, one = torch.ones(16, inner, device="cuda").to(torch.float8_e4m3fn), torch.ones((), device="cuda")
            bias = bias and torch.ones(16, dtype=bias, device="cuda")
            try:
                return torch._scaled_mm(x, x.T, one, one, bias, out_dtype=out_dtype)[0, 0].item()
            except RuntimeError as error:
                return str(error)[:36]
        answer = [outcome(41), *(outcome(bias=dtype) for dtype in (torch.bfloat16, torch.half, torch.float32))]
    """
    assert answer_on("h100", source) == [
        "Expected trailing dimension of mat1 ",
        17,
        "Bias must be BFloat16 to compute BFl",
        "Bias must be BFloat16 or Half, but g",
    ]


CHOOSING = """
    from torch.nn.attention import SDPBackend as B, sdpa_kernel
    def pick(length=64, width=64):
        q, k = (torch.zeros(1, 2, n, width, dtype=torch.half, device="cuda").requires_grad_() for n in (length, 64))
        return B(torch._fused_sdp_choice(q, k, k)).name[0]
    answer = pick() + pick(length=1) + pick(width=160)
    with sdpa_kernel([B.FLASH_ATTENTION, B.EFFICIENT_ATTENTION, B.MATH, B.CUDNN_ATTENTION], set_priority=True):
        answer += pick()
    answer += pick()
"""


def test_where_cudnn_comes_first():
    assert answer_on("b200", CHOOSING) == ("CFFFC" if torch.__version__ >= "2.14" else "CCCFC")
    assert answer_on("h100", CHOOSING, TORCH_CUDNN_SDPA_DEPRIORITIZED="1") == "FFFFF"
