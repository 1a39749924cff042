"""Tells from a failed build's output whether it met a limit of vgpu's, and which."""

import re

# What a missing header or an undeclared name belongs to.
_FEATURES = {
    "CUTLASS": r"cutlass\b|cute\b",
    "wmma": r"(nvcuda::)?wmma\b",
    "cuBLAS": r"cublas|CUBLAS_",
    "cuDNN": r"cudnn|CUDNN_",
    "cuFFT": r"cufft",
    "cuRAND": r"curand",
    "cuSOLVER": r"cusolver",
    "cuSPARSE": r"cusparse",
    "cuComplex": r"cu(Float|Double)?Complex",
    "NVTX's C interface": r"nvtx|nvToolsExt",
    "NCCL's C interface": r"nccl",
    "Thrust": r"thrust\b",
    "libcu++": r"cuda(/|::|$)",
    "textures and surfaces": r"(tex|surf)[123]D|cuda(Texture|Surface|Array|ChannelFormat|ResourceDesc)|texture\b",
    "CUDA's driver API": r"cu[A-Z]|CU(result|context|device|module|function|tensorMap)",
    "this part of cub": r"cub\b",
    "this part of cooperative groups": r"cooperative_groups\b|cg\b",
    "this part of CUDA": r"cuda[A-Z_]|__nv_|__cvta_",
}
_OURS = re.compile(r"error: .*?(vgpu does not support [^\n'\"]+)")
_MISSING_HEADER = re.compile(r"fatal error: (\S+): No such file")
_UNDECLARED = re.compile(
    r"error: '([\w:]+)'(?: in namespace '([\w:]+)')? (?:(?:was|has) not (?:been )?declared|does not name a"
    r"|is not a member of '([\w:]+)'|is not a namespace-name)"
)
_NO_MEMBER = re.compile(r"error: '(?:const |class |struct )*([\w:]+).*' has no member named")
_QUOTES = str.maketrans("\u2018\u2019", "''")


def explain(output: str) -> str | None:
    """The text of the Unsupported error, or None if the fault is the program's own."""
    for line in output.translate(_QUOTES).splitlines():
        if ours := _OURS.search(line):
            return f"{ours[1]}, in a CUDA extension. The compiler said:\n{output.strip()[-2000:]}"
        missing = _MISSING_HEADER.search(line) or _UNDECLARED.search(line) or _NO_MEMBER.search(line)
        names = [name for name in missing.groups() if name] if missing else []
        for feature, pattern in _FEATURES.items():
            if any(re.match(pattern, name) for name in names):
                return f"vgpu does not support {feature}, in a CUDA extension. The compiler said:\n{line}"
    return None


def refuse_libraries(preprocessed: str) -> str | None:
    """A compiler's line for a library that the program brings along, which would fail in ways that do not name it."""
    included = re.search(r'^# 1 "(.*/(?:cutlass/cutlass\.h|cute/config\.hpp))"', preprocessed, re.MULTILINE)
    return included and f"{included[1]}: error: vgpu does not support CUTLASS"
