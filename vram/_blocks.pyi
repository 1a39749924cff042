# No Python interface: other Cython modules use _blocks.pxd.
