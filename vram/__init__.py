"""Virtual VRAM: a caching allocator whose memory spills to disk. It needs numpy, and never imports torch."""

from vram._base._errors import OutOfMemoryError
from vram._handles import Block
from vram._vram import VirtualVRAM

__all__ = ["Block", "OutOfMemoryError", "VirtualVRAM"]
