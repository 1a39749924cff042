# No Python interface: other Cython modules use _reuse.pxd.
