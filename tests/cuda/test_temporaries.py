"""What a card's kernels take besides their results. The figures are worked out from torch's source."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda.cases import deterministic
from tests.cuda.test_memory import peak_of
from tests.helpers import KiB, MiB

# Each is given a float32 matrix of 1 MiB. The peak counts the result too.
CASES = {
    "softmax_backward": (lambda x: torch._softmax_backward_data(x, x, 1, torch.float32), 2 * MiB),
    "log_softmax_backward": (lambda x: torch._log_softmax_backward_data(x, x, 1, torch.float32), MiB),
    "upload": (lambda x: torch.zeros(x.shape).to("cuda", torch.half), MiB // 2),
    "non_blocking_upload": (lambda x: torch.zeros(x.shape).to("cuda", torch.half, non_blocking=True), 3 * MiB // 2),
    "download": (lambda x: x.to("cpu", torch.half), 0),
    "non_blocking_download": (lambda x: x.to("cpu", torch.half, non_blocking=True), MiB // 2),
    "strided_download": (lambda x: x[:, ::2].cpu(), MiB // 2),
    "transposed_download": (lambda x: x.T.cpu(), 0),
    "peer_copy": (lambda x: x[:, ::2].to("cuda:1"), 0),
    "promoted_cumsum": (lambda x: x.view(torch.int32).cumsum(1), 4 * MiB),
    "multinomial": (lambda x: torch.multinomial(x, 1), MiB + 4 * KiB),
    "mask": (lambda x: x[x > 0], MiB // 4 + MiB + 4 * MiB),
    "masked_select": (lambda x: x.masked_select(x > 0), MiB // 4 + MiB + 4 * MiB),
    "median": (lambda x: x.median(), 4 + 8 * MiB),
    "strided_convolution": (lambda x: F.conv2d(x[None, None, ::2], x[None, None, :1, :1]), MiB),
}


@pytest.mark.parametrize(("call", "peak"), CASES.values(), ids=CASES)
def test_peak(call, peak):
    x = torch.ones(512, 512, device="cuda")
    assert peak_of(lambda: call(x)) == peak


def backward_peak(backend, dtype, key_heads=4):
    shapes = [(1, 256, heads, 64) for heads in (4, key_heads, key_heads)]
    inputs = [torch.zeros(shape, dtype=dtype, device="cuda").transpose(1, 2).requires_grad_() for shape in shapes]
    with sdpa_kernel(backend):
        output = F.scaled_dot_product_attention(*inputs, enable_gqa=True)
    return peak_of(lambda: torch.autograd.grad(output, inputs, output, retain_graph=True))


def test_deterministic_flash_backward_has_a_buffer_for_each_split():
    usual = backward_peak(SDPBackend.FLASH_ATTENTION, torch.half)
    assert usual == 3 * 128 * KiB + 4 * KiB + 256 * KiB
    with deterministic():
        assert backward_peak(SDPBackend.FLASH_ATTENTION, torch.half) == usual + (108 // 4 - 1) * 256 * KiB


@pytest.mark.skipif(torch.__version__ < "2.14", reason="efficient attention takes grouped heads from 2.14 on")
def test_grouped_heads_save_nothing_in_efficient_backward():
    whole, grouped = (backward_peak(SDPBackend.EFFICIENT_ATTENTION, torch.float32, heads) for heads in (4, 1))
    assert grouped == whole + 2 * 64 * KiB
