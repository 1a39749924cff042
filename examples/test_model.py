"""Tests that are skipped on a machine with no GPU, unless pytest is given --vgpu."""

import pytest
import torch
from train import Model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_gpu_agrees_with_the_cpu():
    model, tokens = Model(32), torch.randint(256, (2, 8))
    expected = model(tokens)
    torch.testing.assert_close(model.cuda()(tokens.cuda()).cpu(), expected, atol=1e-3, rtol=1e-3)


def test_a_batch_that_was_left_on_the_cpu_is_refused():
    with pytest.raises(RuntimeError, match="same device"):
        Model(32).cuda()(torch.randint(256, (2, 8)))
