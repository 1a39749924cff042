"""Mixed precision, optimizers and checkpoints."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.cuda.cases import CARD0, CARD1, adam_after_one_cpu_step, saved


def test_refuses_bce_loss_under_autocast():
    p = torch.full((3,), 0.5, device="cuda")
    with torch.autocast("cuda"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        nn.BCELoss()(p, p)


def test_refuses_unscaling_float16_gradients():
    weight = nn.Parameter(torch.ones(2, dtype=torch.half, device="cuda"))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cuda")
    scaler.scale(weight.float().sum()).backward()
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        scaler.step(optimizer)


def test_refuses_unscaling_bfloat16_gradients():
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16, device="cuda"))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cuda")
    scaler.scale(weight.float().sum()).backward()
    with pytest.raises(RuntimeError, match="not implemented for 'BFloat16'"):
        scaler.unscale_(optimizer)


def test_refuses_optimizer_state_loaded_before_the_move():
    model, old = adam_after_one_cpu_step()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(old.state_dict())
    model.cuda()(torch.ones(1, 2, device="cuda")).sum().backward()
    with pytest.raises(RuntimeError, match="Tensors of the same index must be on the same device"):
        optimizer.step()


def test_refuses_optimizing_a_moved_leaf():
    image = torch.ones(2, requires_grad=True).to("cuda")
    with pytest.raises(ValueError, match="can't optimize a non-leaf Tensor"):
        torch.optim.SGD([image], lr=0.1)


def test_refuses_cuda_gradient_on_cpu_parameter():
    weight, gradient = nn.Parameter(torch.ones(2)), torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="attempting to assign a gradient with device type 'cuda'"):
        weight.grad = gradient


def test_allows_fused_adamw():
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.0, fused=True)
    weight.sum().backward()
    optimizer.step()
    assert weight.tolist() == pytest.approx([0.9, 0.9]) and optimizer.state[weight]["step"].device == CARD0


def test_allows_cpu_state_dict_into_cuda_module():
    source, target = nn.Linear(2, 2), nn.Linear(2, 2).cuda()
    target.load_state_dict(source.state_dict())
    assert target.weight.device == CARD0 and torch.equal(target.weight.cpu(), source.weight)


def test_allows_save_and_load_to_keep_card_and_sharing():
    x = torch.zeros(4, device="cuda:1")
    whole, tail = torch.load(saved([x, x[2:]]), weights_only=True)
    tail.add_(1)
    assert whole.device == CARD1 and whole.tolist() == [0.0, 0.0, 1.0, 1.0]


def test_allows_deepcopy_and_pickle():
    layer = nn.Linear(2, 2).to("cuda:1")
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.weight.device == CARD1 and torch.equal(twin.weight, layer.weight)
        assert twin.weight.data_ptr() != layer.weight.data_ptr()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
def test_scaled_steps_agree_with_the_cpu(kind, options):
    torch.manual_seed(0)
    host, x = nn.Linear(3, 2), torch.randn(4, 3)
    model = copy.deepcopy(host).cuda()
    plain, optimizer = kind(host.parameters(), lr=0.1), kind(model.parameters(), lr=0.1, **options)
    scaler = torch.amp.GradScaler("cuda", init_scale=4.0)
    for _ in range(3):
        host(x).square().sum().backward()
        scaler.scale(model(x.cuda()).square().sum()).backward()
        plain.step(), scaler.step(optimizer), scaler.update()
        plain.zero_grad(), optimizer.zero_grad()
    torch.testing.assert_close(model.weight.cpu(), host.weight)


def test_capturable_adam_and_a_learning_rate_on_the_cpu():
    for options in ({"capturable": True, "lr": 0.1}, {"fused": True, "lr": torch.tensor(0.1)}):
        weight = nn.Parameter(torch.ones(2, device="cuda"))
        optimizer = torch.optim.Adam([weight], **options)
        weight.sum().backward()
        optimizer.step()
        assert weight.tolist() == pytest.approx([0.9, 0.9], abs=1e-5)


def test_clipping_across_cards():
    weights = [nn.Parameter(torch.ones(2, device=device)) for device in (CARD0, CARD1)]
    (weights[0].to(CARD1) + weights[1]).sum().backward()
    assert nn.utils.clip_grad_norm_(weights, 1.0).item() == pytest.approx(2.0)
    assert weights[0].grad.tolist() == pytest.approx([0.5, 0.5], abs=1e-5)


def test_rnn_under_autocast():
    with torch.autocast("cuda"):
        output, _ = nn.LSTM(2, 3).cuda()(x := torch.ones(4, 1, 2, device="cuda", requires_grad=True))
    output.sum().backward()
    assert output.dtype == torch.half and x.grad.dtype == torch.float32
