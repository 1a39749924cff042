import contextlib
import ctypes
import re
import warnings

import torch

from tests.helpers import write

WITH_HALF_OPERATORS = [f"-U__CUDA_NO_{name}__" for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS")]


def kernel(source, name="k", options=()):
    """A function of the grid, the block and the arguments. A size may be one number."""
    compiled = torch.cuda._compile_kernel(source, name, nvcc_options=list(options))

    def launch(grid, block, *arguments, **more):
        grid, block = ((size, 1, 1) if isinstance(size, int) else size for size in (grid, block))
        compiled(grid, block, list(arguments), **more)

    return launch


def host_code(folder, *sources, **options):
    """A library with `extern "C"` functions. It has none of torch's headers, which take long to compile."""
    from torch.utils.cpp_extension import load

    files = [str(write(folder / f"code{number}.cu", source)) for number, source in enumerate(sources)]
    name = re.sub(r"\W", "_", folder.name)
    return ctypes.CDLL(load(name, files, build_directory=str(folder), is_python_module=False, **options))


def pointer(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def zeros(*shape, dtype=torch.int32, device="cuda"):
    return torch.zeros(shape, dtype=dtype, device=device)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to("cuda", dtype)


@contextlib.contextmanager
def warned():
    """The warnings that the block gives, as their category's name and their text."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [f"{each.category.__name__}: {each.message}" for each in caught]
