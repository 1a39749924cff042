"""Builds vram's Cython modules. The torch bridge is built on first use instead: see vgpu/bridge/_build.py."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=["vram"],
        depends=["vram/vram.h"],
        define_macros=[("_GNU_SOURCE", "1")],
        extra_compile_args=["-O3", "-g0"],
    )
    for source in sorted(Path("vram").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build",
        force=True,  # Cython misses changed .pxd files that are reached by `from vram cimport ...`
        compiler_directives={"language_level": 3, "cdivision": True, "auto_pickle": False},
    )
)
