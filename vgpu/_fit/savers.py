"""Tells the guard on the user's files which writes are checkpoints, and sends those from native code through it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from wrapt import register_post_import_hook

from vgpu._backend.libraries.safetensors_files import replace_everywhere
from vgpu._fit.files import Files


def _guard_saver(files: Files, save: Callable[..., Any], position: int, keyword: str) -> Any:
    @functools.wraps(save)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        by_position = len(args) > position
        with files.saving(args[position] if by_position else kwargs.get(keyword)) as target:
            if by_position:
                return save(*args[:position], target, *args[position + 1 :], **kwargs)
            return save(*args, **{**kwargs, keyword: target})

    return guarded


def install(files: Files) -> None:
    replace_everywhere(torch.save, _guard_saver(files, torch.save, 1, "f"))
    replace_everywhere(torch.jit.save, _guard_saver(files, torch.jit.save, 1, "f"))
    core: Any = torch._C
    for scripted in (core.ScriptModule, core.ScriptFunction):
        scripted.save = _guard_saver(files, scripted.save, 1, "filename")
    writer = core.PyTorchFileWriter  # of torch.export and torch.package too
    writer.__init__ = _guard_saver(files, writer.__init__, 1, "file_name")

    def guard_safetensors(module: ModuleType) -> None:
        replace_everywhere(module.save_file, _guard_saver(files, module.save_file, 1, "filename"))

    def guard_distributed(filesystem: ModuleType) -> None:
        create = filesystem.FileSystem.create_stream

        @contextlib.contextmanager
        def guarded(self: Any, path: Any, mode: str) -> Iterator[Any]:
            with files.saving(path if "w" in mode else None), create(self, path, mode) as stream:
                yield stream

        filesystem.FileSystem.create_stream = guarded

    def guard_hdf5(h5py: ModuleType) -> None:
        start = h5py.File.__init__

        def guarded(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            start(self, name if mode == "r" else files.for_writing(name, mode != "w"), mode, *args, **kwargs)

        h5py.File.__init__ = guarded

    register_post_import_hook(guard_safetensors, "safetensors.torch")
    register_post_import_hook(guard_safetensors, "safetensors.numpy")
    register_post_import_hook(guard_distributed, "torch.distributed.checkpoint.filesystem")
    register_post_import_hook(guard_hdf5, "h5py")
