# No Python interface: other Cython modules use _frames.pxd.
