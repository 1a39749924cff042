"""What torch's own table of operators, which ships in every build, says of CUDA.

It is read with regular expressions, since a YAML parser would take half of the time allowed for starting.
"""

import functools
import re

from vgpu.bridge._build import find_torch


@functools.cache
def _entries() -> dict[str, str]:
    text = (find_torch().folder.parent / "torchgen/packaged/ATen/native/native_functions.yaml").read_text()
    return {entry[: entry.index("(")]: entry for entry in re.sub(r"#.*", "", text).split("\n- func: ")[1:]}


@functools.cache
def kernels() -> dict[str, set[str]]:
    """The dispatch keys for which each op, such as "add.Tensor", has a kernel."""
    keys, delegates = {}, {}
    for op, entry in _entries().items():
        keys[op] = set(", ".join(re.findall(r"\n    ([A-Z][\w, ]+):", entry)).replace(" ", "").split(","))
        if "ufunc_inner_loop" in entry:
            keys[op] |= {"CPU", "CUDA"}
        if "structured_delegate" in entry:
            delegates[op] = entry.partition("structured_delegate:")[2].split()[0]
    for op, delegate in delegates.items():
        keys[op] |= keys[delegate] & {"CPU", "CUDA"}
    return keys


def checks_devices(op: str, key: str) -> bool:
    """Whether torch wraps the op's kernel in a check that its positional and `out` tensors are on one device."""
    return key in kernels().get(op, ()) and "device_check: NoCheck" not in _entries()[op]
