"""Collectives and training under torchrun. The checks themselves are in programs/."""

import pytest

from tests.distributed.launch import checks_of, run_checks


@pytest.fixture(scope="module")
def collectives(tmp_path_factory):
    return run_checks(tmp_path_factory.mktemp("ranks"), "collectives", 3, "--ram", "24MiB")


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """With this budget every tensor is evicted after every op."""
    return run_checks(tmp_path_factory.mktemp("ranks"), "training", 2, "--ram", "2B")


@pytest.fixture(scope="module")
def debugging(tmp_path_factory):
    return run_checks(tmp_path_factory.mktemp("ranks"), "debugging", 2, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})


@pytest.mark.parametrize("check", checks_of("collectives"))
@pytest.mark.slow
def test_collectives(collectives, check):
    collectives(check)


@pytest.mark.parametrize("check", checks_of("training"))
@pytest.mark.slow
def test_training(training, check):
    training(check)


@pytest.mark.parametrize("check", checks_of("debugging"))
def test_debug_mode(debugging, check):
    debugging(check)


@pytest.mark.slow
def test_the_ranks_end_cleanly(collectives, training, debugging):
    for launch in (collectives, training, debugging):
        assert launch.status == 0, launch.output
