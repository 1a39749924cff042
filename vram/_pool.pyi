# No Python interface: other Cython modules use _pool.pxd.
