"""The ways to start ranks, and to lose one."""

import contextlib
import re
import signal

import pytest

from tests.distributed.launch import free_port, output_of, program, run, started, torchrun

MACHINE = ["--gpus", 2, "--ram", "64MiB"]
ON_ONE_NODE = ["rank 0: nccl on cuda:0 in 32 MiB", "rank 1: nccl on cuda:1 in 32 MiB"]


def reports(output):
    return sorted(re.findall(r"rank \d: .*", output))


@contextlib.contextmanager
def by_hand(ranks, *arguments):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    with contextlib.ExitStack() as stack:
        environments = [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        yield [stack.enter_context(started(*arguments, env=env)) for env in environments]


def test_spawn(tmp_path):
    assert reports(run(*MACHINE, *program("job"), "spawn", tmp_path)) == ON_ONE_NODE


@pytest.mark.slow
def test_accelerate_launch(tmp_path):
    launch = ["-m", "accelerate.commands.launch", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    output = run(*MACHINE, *launch, *program("job"), "accelerate", env={"HF_HOME": str(tmp_path)})
    assert reports(output) == ON_ONE_NODE


@pytest.mark.slow
def test_ranks_started_by_hand_in_debug_mode(monkeypatch):
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    with by_hand(2, *MACHINE, *program("job"), "plain") as ranks:
        assert reports("".join(map(output_of, ranks))) == ON_ONE_NODE


@pytest.mark.slow
def test_two_agents_are_two_nodes():
    port = free_port()

    def agent(node):
        launch = torchrun(1, "--nnodes", 2, "--node-rank", node, port=port)
        return started("--ram", "64MiB", *launch, *program("job"), "plain")

    with agent(0) as first, agent(1) as second:
        output = output_of(first) + output_of(second)
    assert reports(output) == [f"rank {rank}: nccl on cuda:0 in 64 MiB" for rank in range(2)]


@pytest.mark.slow
def test_a_rank_that_dies_gives_the_others_an_error():
    with by_hand(3, "--gpus", 3, *program("dying")) as ranks:
        for rank, status in zip(ranks, (7, 0, -signal.SIGKILL), strict=True):
            output_of(rank, status)


@pytest.mark.parametrize("race", ["ddp_outlives_its_group", "gloo_takes_both_kinds_of_tensor"])
@pytest.mark.slow
def test_nobody_waits_for_gloo_with_the_gil(race):
    assert "ended with 1.0" in run(*program("racing"), race)


def test_several_cards_in_one_process(tmp_path):
    output = run("--gpus", 2, *program("one_process"), tmp_path)
    for line in ("DataParallel on cuda:0 cuda:1", "device_map on cuda:0 cuda:1", "fake group of 64"):
        assert line in output
