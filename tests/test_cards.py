"""The known cards: their figures, and their names as people type them."""

import pytest

from tests.helpers import GiB, MiB
from vgpu._cards import CARDS, find_card

# Total less free less reserved, in MiB, from out-of-memory messages that people posted. Most of the cards are inferred
# from their capacity. An RTX 4090's 590 MiB is left out, since that program held CUDA graphs.
OUTSIDE_TORCH = {
    "t4": [101, 133, 156],
    "l4": [244, 253],
    "rtx3090": [319],
    "rtx5090": [511, 601, 603, 610],
    "a100-40gb": [506, 509, 516, 526, 542],
    "a100": [506, 509, 516, 526, 542],
    "h100": [616, 678, 687, 777],
    "h200": [616, 678, 687, 777],
}


@pytest.mark.parametrize(("key", "real"), OUTSIDE_TORCH.items())
def test_the_context_estimate_is_just_above_a_real_cards_highest(key, real):
    assert 0 <= CARDS[key].context / MiB - max(real) <= 32


def test_a_card_made_small_keeps_room_for_tensors():
    assert CARDS["h100"]._replace(memory=256 * MiB).context == 8 * MiB


def test_a_total_is_a_little_under_the_size_on_the_box():
    assert [key for key, card in CARDS.items() if not 0.9 < card.memory / (card.gb * GiB) < 1] == []


def test_geforces_have_no_peer_access():
    assert [CARDS[key].has_peer_access for key in ("rtx4090", "rtx3060", "a6000", "h100")] == [False, False, True, True]


@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("t4", ["t4 16gb", "Tesla T4 15GB", "NVIDIA T4 Tensor Core GPU", "T4-16G", "t416gb"]),
        ("v100", ["V100", "Tesla V100-SXM2-16GB", "Tesla V100-PCIE-16GB", "v100 16g"]),
        ("v100-32gb", ["Tesla V100-SXM2-32GB", "V100 32 GB", "v100_32"]),
        ("a10g", ["A10G", "a10 g", "a10gb", "A10G 24GB"]),
        ("l40s", ["L40S", "nvidia l40s 48GB"]),
        ("a100", ["A100", "A100 80GB", "a10080g", "NVIDIA A100 80GB PCIe", "80GB A100", "A100 SXM"]),
        ("a100-40gb", ["a100 40g", "A100-PCIE-40GB", "A100 (40 GiB)", "a100-40", "A100 40GB SXM4"]),
        ("h100", ["H100 SXM", "h100-80gb", "H100 SXM5 80GB", "NVIDIA H100 80GB HBM3"]),
        ("b200", ["B200 180GB", "B200 192GB"]),
        ("a6000", ["A6000", "RTX A6000", "rtxa6000 48gb"]),
        ("rtxpro6000", ["RTX PRO 6000", "RTX 6000 Pro", "RTX PRO 6000 Blackwell Workstation Edition 96GB"]),
        ("rtx4060", ["4060", "RTX 4060 8GB"]),
        ("rtx4060ti-16gb", ["4060 Ti 16GB", "4060ti"]),
        ("rtx4090", ["rtx 4090 24gb", "4090", " GeForce RTX™ 4090 24GB GDDR6X\n"]),
    ],
)
def test_names_as_people_type_them(key, names):
    assert {name: find_card(name).key for name in names} == dict.fromkeys(names, key)


def test_every_card_is_found_by_its_name_with_and_without_its_size():
    for card in CARDS.values():
        assert find_card(card.name) == find_card(f"{card.key.partition('-')[0]} {card.gb} GB".upper()) == card


@pytest.mark.parametrize(("name", "gb"), [("4090 48GB", 48), ("RTX 4060 Ti 8GB", 8), ("a100 60g", 60), ("t4 8gb", 8)])
def test_a_size_that_is_not_listed_suggests_the_memory_flag(name, gb):
    with pytest.raises(ValueError, match=f"--memory {gb}GiB"):
        find_card(name)


@pytest.mark.parametrize(
    "name", ["", "A10", "L40 48GB", "RTX 6000 Ada", "H100 PCIe", "H100 NVL", "3060 Ti", "4090 Laptop", "A1000 8GB"]
)
def test_another_model_is_not_taken_for_its_neighbour(name):
    with pytest.raises(ValueError, match="The cards are"):
        find_card(name)
