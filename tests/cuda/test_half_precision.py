"""Where the CPU's half-precision kernels would give far worse values than a card's."""

import pytest
import torch
import torch.nn.functional as F

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])

MANY = 3000


def first_class(x, *shape):
    return torch.zeros(shape, dtype=torch.long, device=x.device)


def gradient(function):
    def of(x):
        y = function(x.requires_grad_())
        return torch.autograd.grad(y, x, torch.ones_like(y))[0]

    return of


def sample(x):
    return F.grid_sample(x[:, :, :-2].movedim(-1, 1), x[:, :, -2:].expand(1, -1, 2, 2), align_corners=False)


CASES = {
    "prod": ((200,), lambda x: (x / 8 + 0.9375).to(torch.bfloat16).to(x.dtype).prod()),
    "embedding": ((2, 3), gradient(lambda x: F.embedding(first_class(x, MANY), x))),
    "embedding bag": ((2, 3), gradient(lambda x: F.embedding_bag(first_class(x, 1, MANY), x, mode="sum"))),
    "nll_loss": ((MANY, 2), lambda x: F.nll_loss(x * 64, first_class(x, MANY))),
    "weighted nll_loss": ((MANY, 2), lambda x: F.nll_loss(x * 256, first_class(x, MANY), x.new_full([2], 0.5))),
    "log_softmax": ((90_000,), lambda x: (x / 64).log_softmax(0)),
    "adaptive_avg_pool3d": ((1, 32, 32, 32), lambda x: F.adaptive_avg_pool3d(x * 64, 2)),
    "avg_pool2d": ((1, 48, 48), gradient(lambda x: F.avg_pool2d(x, 24, 1))),
    "fold": ((576, 625), lambda x: F.fold(x, 48, 24)),
    "grid_sample": ((1, 700, 4, 2), sample),
    "coalesce": ((MANY,), lambda x: torch.sparse_coo_tensor(first_class(x, 1, MANY), x, [1]).coalesce().values()),
    "sparse sum": ((3,), lambda x: (x.to_sparse() + x.to_sparse()).to_dense()),
}


@halves
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(("shape", "function"), CASES.values(), ids=CASES)
def test_agrees_with_float64(shape, function, dtype):
    x = torch.randint(16, shape, generator=torch.Generator().manual_seed(0)) / 16
    actual, expected = function(x.to("cuda", dtype)), function(x.double())
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.cpu().double(), expected, atol=0, rtol=2 * torch.finfo(dtype).eps)


@halves
@pytest.mark.parametrize("family", [torch.distributions.Gamma, torch.distributions.Beta])
def test_samples_stay_inside_the_support(family, dtype):
    small = torch.full((200,), 0.05, device="cuda", dtype=dtype)
    samples = family(small, small).sample()
    assert samples.min() > 0 and (family is torch.distributions.Gamma or samples.max() < 1)


@pytest.mark.parametrize(
    ("source", "parameters", "message"),
    [
        (torch.float32, torch.bfloat16, "Expected weight to have type Float but got BFloat16"),
        (torch.bfloat16, torch.float16, "Expected weight to have type Float but got Half"),
    ],
)
def test_batch_norm_refuses_parameters_of_another_half_dtype(source, parameters, message):
    with pytest.raises(RuntimeError, match=message):
        torch.nn.BatchNorm1d(2).to("cuda", parameters)(torch.ones(3, 2, device="cuda", dtype=source))
