# No Python interface: other Cython modules use _arena.pxd.
