"""Numpy arrays kept in a pool by name."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from vram._handles import Block, PoolHandle

if TYPE_CHECKING:  # numpy is imported on use, since the `vgpu` command has no need of it
    import numpy as np
    from numpy.typing import NDArray

_PIECE_BYTES = 2 << 20  # pinned at a time, so that an array larger than the RAM budget stays within it


class _Entry(NamedTuple):
    block: Block
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class TensorStorage:
    """`VirtualVRAM.storage`. Arrays are copied in and out, so nothing here shares memory with the caller."""

    def __init__(self, pool: PoolHandle) -> None:
        self._pool = pool
        self._entries: dict[Hashable, _Entry] = {}

    def store_tensor(self, id: Hashable, array: NDArray[Any]) -> None:
        """Keep a copy of `array`. An earlier array of that id is replaced once the new one is safely in."""
        import numpy as np

        if not isinstance(array, np.ndarray | np.generic) or isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"store_tensor keeps plain numpy arrays, not {type(array).__name__}: convert it first")
        if array.dtype.hasobject:
            raise TypeError(f"an array of dtype {array.dtype} holds pointers: convert it to a fixed-size dtype")
        hash(id)
        block = self._pool.allocate(array.nbytes)
        try:
            for offset, piece in _pieces(np.asarray(array)):
                with block.view(offset, piece.nbytes) as view:
                    np.copyto(np.ndarray(piece.shape, piece.dtype, view), piece)
        except OSError:
            block.free()  # now, rather than when the traceback goes
            raise
        self._entries[id] = _Entry(block, array.shape, array.dtype)

    def load_tensor(self, id: Hashable) -> NDArray[Any]:
        """A new C-contiguous array with the stored shape, dtype and values."""
        import numpy as np

        block, shape, dtype = self._find(id)
        array = np.empty(shape, dtype)
        for offset, piece in _pieces(array):
            block._read(offset, piece.nbytes, functools.partial(_fill, piece))
        return array

    def delete_tensor(self, id: Hashable) -> None:
        """Forget an array. Its memory is freed as soon as no other thread is loading it."""
        self._find(id)
        self._entries.pop(id, None)

    def list_tensors(self) -> list[Hashable]:
        """The ids, oldest first."""
        return list(self._entries)

    def __contains__(self, id: object) -> bool:
        return id in self._entries

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.list_tensors())

    def __len__(self) -> int:
        return len(self._entries)

    def _find(self, id: Hashable) -> _Entry:
        try:
            return self._entries[id]
        except KeyError:
            raise KeyError(f"no tensor is stored as {id!r}: list_tensors() gives the ids") from None


def _fill(piece: NDArray[Any], view: memoryview) -> None:
    import numpy as np

    np.copyto(piece, np.ndarray(piece.shape, piece.dtype, view))


def _pieces(array: NDArray[Any], offset: int = 0) -> Iterator[tuple[int, NDArray[Any]]]:
    """Views that cover `array`, each with its byte offset in a C-contiguous copy."""
    if array.nbytes <= _PIECE_BYTES or array.ndim == 0:
        if array.nbytes:
            yield offset, array
        return
    row_bytes = array.nbytes // len(array)
    rows = _PIECE_BYTES // row_bytes
    for start in range(0, len(array), max(rows, 1)):
        yield from _pieces(array[start : start + rows] if rows else array[start, ...], offset + start * row_bytes)
