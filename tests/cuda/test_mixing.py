"""Which operands may be on another device."""

import multiprocessing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, Dataset

from tests.cuda.cases import CARD0, CARD1, MIXED, saved
from tests.helpers import python


def test_refuses_add_of_cpu_tensor():
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match=MIXED):
        x + torch.rand(3)


def test_refuses_one_element_cpu_vector_as_scalar():
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match=MIXED):
        x * torch.tensor([2.0])


def test_refuses_comparison_with_cpu_labels():
    predicted = torch.eye(3, device="cuda").argmax(1)
    with pytest.raises(RuntimeError, match=MIXED):
        predicted.eq(torch.arange(3))


def test_refuses_assert_close_across_devices():
    x = torch.ones(2, device="cuda")
    with pytest.raises(AssertionError, match="'device' do not match"):
        torch.testing.assert_close(x, torch.ones(2))


def test_refuses_matmul_with_cpu_matrix():
    x = torch.ones(2, 2, device="cuda")
    with pytest.raises(RuntimeError, match=MIXED):
        torch.ones(2, 2) @ x


def test_refuses_cat_with_cpu_tensor():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match=MIXED):
        torch.cat([x, torch.zeros(2)])


def test_refuses_embedding_of_cpu_ids():
    table = nn.Embedding(5, 2).cuda()
    with pytest.raises(RuntimeError, match=MIXED):
        table(torch.tensor([1, 2]))


def test_refuses_conv_with_cpu_weights():
    conv, x = nn.Conv2d(2, 2, 3), torch.ones(1, 2, 8, 8, device="cuda")
    with pytest.raises(RuntimeError, match=r"Input type \(torch.cuda.FloatTensor\) and weight type"):
        conv(x)


def test_refuses_conv_on_cpu_input():
    conv = nn.Conv2d(2, 2, 3).cuda()
    with pytest.raises(RuntimeError, match=f"should be the same|{MIXED}"):
        conv(torch.ones(1, 2, 8, 8))


def test_refuses_cuda_index_on_cpu_tensor():
    keep = torch.tensor([True, False, True], device="cuda")
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        torch.arange(3)[keep]


def test_refuses_index_put_of_cpu_values():
    x, rows = torch.zeros(4, device="cuda"), torch.tensor([0, 2], device="cuda")
    with pytest.raises(RuntimeError, match=MIXED):
        x[rows] = torch.ones(2)


def test_refuses_masked_fill_with_cpu_mask():
    scores = torch.ones(2, 2, device="cuda")
    with pytest.raises(RuntimeError, match="expected self and mask to be on the same device"):
        scores.masked_fill_(torch.eye(2, dtype=torch.bool), 0.0)


def test_refuses_cross_entropy_with_cpu_target():
    logits = torch.rand(2, 3, device="cuda")
    with pytest.raises(RuntimeError, match=MIXED):
        F.cross_entropy(logits, torch.tensor([0, 2]))


def test_refuses_loss_across_two_cards():
    logits, target = torch.rand(2, 3, device="cuda:1"), torch.tensor([0, 2], device="cuda:0")
    with pytest.raises(RuntimeError, match=MIXED):
        F.cross_entropy(logits, target)


def test_refuses_invalid_device_ordinal():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1).to("cuda:7")


def test_refuses_loading_checkpoint_onto_missing_card():
    file = saved(torch.ones(2, device="cuda"))
    with pytest.raises(RuntimeError, match="Attempting to deserialize object on CUDA device 7"):
        torch.load(file, map_location="cuda:7")


def test_refuses_numpy():
    x = torch.ones(2, device="cuda")
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        x.numpy()


def test_refuses_cuda_lengths_in_pack_padded_sequence():
    x, lengths = torch.ones(3, 2, 1, device="cuda"), torch.tensor([3, 2], device="cuda")
    with pytest.raises(RuntimeError, match="'lengths' argument should be a 1D CPU int64 tensor"):
        pack_padded_sequence(x, lengths)


def test_refuses_python_apply():
    x = torch.ones(2, device="cuda")
    with pytest.raises(TypeError, match="only implemented on CPU tensors"):
        x.apply_(abs)


def test_refuses_legacy_cpu_constructor_with_cuda_device():
    with pytest.raises(RuntimeError, match="legacy constructor expects device type: cpu"):
        torch.Tensor([1.0, 2.0], device="cuda")


def test_refuses_pinning_cuda_tensor():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        x.pin_memory()


class MovesItemsToCard(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.ones(2).to("cuda")


def test_refuses_cuda_in_forked_worker():
    torch.ones(1, device="cuda")  # the parent uses the card first
    loader = DataLoader(MovesItemsToCard(), num_workers=1, multiprocessing_context="fork", timeout=30)
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(loader)


def test_allows_cpu_scalar_in_binary_op():
    x, two = torch.ones(2, device="cuda"), torch.tensor(2.0)
    assert (x * two).device == (two - x).device == (x > two).device == CARD0
    assert x.add_(two).tolist() == [3.0, 3.0]


def test_allows_cpu_scalar_in_where():
    x = torch.tensor([-1.0, 1.0], device="cuda")
    y = torch.where(x > 0, x, torch.tensor(0.0))
    assert y.device == CARD0 and y.tolist() == [0.0, 1.0]


def test_allows_cpu_index_on_cuda_tensor():
    x = torch.arange(3, device="cuda")
    for index in (torch.tensor([0, 2]), torch.tensor([True, False, True]), np.array([0, 2]), [0, 2]):
        assert x[index].device == CARD0 and x[index].tolist() == [0, 2]


def test_allows_copy_between_any_devices():
    first = torch.empty(2, device="cuda:0").copy_(torch.tensor([1, 2]))
    second = torch.empty(3, 2, dtype=torch.half, device="cuda:1").copy_(first)
    assert second.device == CARD1 and torch.empty(3, 2).copy_(second).tolist() == [[1.0, 2.0]] * 3


def test_allows_moves_to_copy_rather_than_alias():
    host = torch.zeros(2)
    x = host.to("cuda")
    host.add_(1)
    x.cpu().add_(1)
    assert x.tolist() == [0.0, 0.0]
    assert x.to("cuda") is x and x.cuda() is x


def test_allows_views_to_share_card_memory():
    x = torch.zeros(2, 2, device="cuda")
    x.t()[1].fill_(3)
    assert x.tolist() == [[0.0, 3.0], [0.0, 3.0]]
    assert x[1].data_ptr() == x.data_ptr() + 8 and x.untyped_storage().device == CARD0


def test_allows_explicit_reads_to_host():
    x = torch.tensor([1.0, 2.0], device="cuda")
    assert x.numpy(force=True).tolist() == x.tolist() == [float(v) for v in x]
    assert torch.tensor([x[0], x[1]]).is_cpu and torch.as_tensor(x) is x


def test_allows_moved_parameter_to_silently_stop_being_one():
    module = nn.Module()
    module.weight = nn.Parameter(torch.ones(2)).to("cuda")
    assert list(module.parameters()) == [] and not module.weight.is_leaf


def test_allows_module_move_to_keep_parameter_objects():
    norm = nn.BatchNorm1d(2)
    norm.plain, weight = torch.ones(2), norm.weight
    norm.cuda()
    assert norm.weight is weight and type(weight) is nn.Parameter
    assert weight.device == norm.running_mean.device == CARD0 and norm.plain.is_cpu


def card(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


SCALAR, INDEX = torch.tensor(2.0), torch.tensor([0])


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.ones(2) * card(),
        lambda: SCALAR.clone().add_(card()),
        lambda: card() + torch.ones((), device="cuda:1"),
        lambda: torch.add(card(2), card(2), out=torch.ones(2)),
        lambda: torch.neg(SCALAR, out=card()),
        lambda: torch.stack([card(), SCALAR]),
        lambda: torch.cat([torch.tensor([]), card(2)]),
        lambda: card(2).clamp(SCALAR, SCALAR),
        lambda: card(2).gather(0, INDEX),
        lambda: card(2).index_select(0, INDEX),
        lambda: card(2).scatter_(0, INDEX, 1.0),
        lambda: card(2).index_fill(0, INDEX, 1.0),
        lambda: card(2).masked_select(torch.tensor([True, False])),
        lambda: torch.where(torch.tensor([True]), card(1), card(1)),
        lambda: torch.equal(card(2), torch.ones(2)),
        lambda: torch.isin(card(2), torch.ones(2)),
        lambda: torch.searchsorted(card(2), torch.ones(2)),
        lambda: F.mse_loss(card(2), torch.ones(2)),
        lambda: F.layer_norm(card(2), (2,), torch.ones(2)),
        lambda: F.batch_norm(card(2, 2), torch.ones(2), torch.ones(2)),
        lambda: F.linear(card(2, 2), card(2, 2), torch.ones(2)),
        lambda: F.scaled_dot_product_attention(*[card(1, 1, 2, 8)] * 3, attn_mask=torch.zeros(2, 2)),
        lambda: torch.eye(2).to_sparse() @ card(2, 2),
    ],
)
def test_refuses_other_mixes(call):
    for _ in range(2):  # the bridge remembers what was allowed
        with pytest.raises(RuntimeError, match=MIXED):
            call()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: card(1) ** SCALAR, 1),
        (lambda: SCALAR ** card(1), 2),
        (lambda: card(1).maximum(SCALAR), 2),
        (lambda: card(1).lerp(card(1) * 2, SCALAR), 3),
        (lambda: card(1).addcmul(card(1), SCALAR), 3),
        (lambda: card(1).fill_(SCALAR), 2),
        (lambda: card(1).masked_fill(card(1, dtype=torch.bool), SCALAR), 2),
        (lambda: card(1).index_fill(0, INDEX.cuda(), SCALAR), 2),
        (lambda: card(1).index_put((INDEX,), SCALAR), 2),
        (lambda: torch.where(card(1) > 0, SCALAR, -SCALAR), 2),
        (lambda: torch.where(torch.tensor(True), card(1), SCALAR), 1),
        (lambda: card(1).bernoulli_(torch.zeros(1)), 0),
        (lambda: torch._foreach_mul([card(1), torch.ones(1), card(1).to("cuda:1")], 2.0)[0], 2),
        (lambda: torch._foreach_mul([card(1)], SCALAR)[0], 2),
        (lambda: torch.full((1,), SCALAR, device="cuda"), 2),
    ],
)
def test_allows_other_cpu_operands(call, expected):
    for _ in range(2):
        result = call()
        assert result.device == CARD0 and result.item() == expected


def test_allows_a_cards_scalar_into_a_cpu_tensor():
    host = torch.zeros(2)
    host[0] = card() * 3
    assert host.tolist() == [3, 0] and host.fill_(card()) is host and host.tolist() == [1, 1]
    host[INDEX] = card() * 5
    assert host.tolist() == [5, 1]


def test_refuses_an_rnn_state_on_the_cpu():
    with pytest.raises(RuntimeError, match="Input and hidden tensors are not at the same device"):
        nn.GRU(2, 2).cuda()(card(1, 1, 2), torch.zeros(1, 1, 2))


def test_refuses_a_cards_tensor_in_a_forked_child():
    x, context = card(2), multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def child():
        try:
            results.put(str(x + 1))
        except RuntimeError as error:
            results.put(str(error))

    process = context.Process(target=child)
    process.start()
    process.join(60)
    assert results.get().startswith("CUDA error: initialization error")


def test_allows_a_fork_before_cuda_starts():
    python("""
        import multiprocessing, torch
        torch.manual_seed(0), torch.cuda.device_count()
        def child():
            assert torch.ones(2, device="cuda").sum().item() == 2
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start(), process.join()
        assert process.exitcode == 0
    """)
