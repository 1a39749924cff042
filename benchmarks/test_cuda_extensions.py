"""CUDA C++ on the host: the two modes against each other and torch's op, and builds against a plain C++ extension's."""

import pytest

from benchmarks.worker import Worker


def kernel(*arguments):
    return Worker("cuda_kernels:kernel", *arguments, cards=True)


@pytest.mark.parametrize("name", ["add", "matmul"])
def test_fast(race, name):
    race(kernel(name, "fast"), {"one core": kernel(name, "fast", 1), "torch's op": kernel(name, "torch")}, rounds=15)


@pytest.mark.parametrize("name", ["add", "matmul"])
def test_checked(race, name):
    race(kernel(name, "checked"), {"the fast mode": kernel(name, "fast")}, rounds=9)


@pytest.mark.parametrize("is_cached", [False, True])
def test_load(race, is_cached):
    ours, plain = (Worker("cuda_kernels:load", has_kernel, is_cached, cards=True) for has_kernel in (True, False))
    race(ours, {"an extension with no CUDA": plain}, rounds=5 if is_cached else 2, warm_up=int(is_cached))
