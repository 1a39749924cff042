"""What CUDA's fused optimizers check, and the state that only they take."""

import pytest
import torch


def stepped(kind, start, **options):
    weight = torch.nn.Parameter(start.clone())
    optimizer = kind([weight], lr=0.1, fused=True, **options)
    weight.grad = start.cos()
    optimizer.step()
    return weight, optimizer


@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.Adam, {}), (torch.optim.AdamW, {"amsgrad": True}), (torch.optim.SGD, {"momentum": 0.9})],
)
def test_refuses_state_in_another_layout(kind, options):
    start = torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    weight, optimizer = stepped(kind, start.cuda(), **options)
    torch.testing.assert_close(weight.cpu(), stepped(kind, start, **options)[0])
    weight.data, weight.grad = weight.data.contiguous(), weight.grad.contiguous()
    with pytest.raises(RuntimeError, match="must have same dtype, device, and layout"):
        optimizer.step()


def adam_step(op, parameter, state, amsgrad):
    start = torch.linspace(1, 2, 5, device="cuda").bfloat16()
    lists = [[start.to(dtype, copy=True) for _ in range(2)] for dtype in (parameter, parameter, state, state, state)]
    steps = [torch.ones((), device="cuda")] * 2
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.5, "weight_decay": 0.1, "eps": 1e-8, "maximize": False}
    op(*lists[:4], lists[4] if amsgrad else [], steps, amsgrad=amsgrad, **options)
    return lists


@pytest.mark.parametrize(("op", "amsgrad"), [(torch._fused_adam_, False), (torch._fused_adamw_, True)])
def test_adam_takes_bfloat16_state_for_float32_parameters(op, amsgrad):
    mixed, plain = (adam_step(op, torch.float32, state, amsgrad) for state in (torch.bfloat16, torch.float32))
    expected = [*plain[:2], *([tensor.bfloat16() for tensor in tensors] for tensors in plain[2:])]
    torch.testing.assert_close(mixed, expected, atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="requires float32 params, got BFloat16"):
        adam_step(op, torch.bfloat16, torch.float32, amsgrad)
    with pytest.raises(RuntimeError, match="requires bfloat16 optimizer states, got Half"):
        adam_step(op, torch.float32, torch.float16, amsgrad)
