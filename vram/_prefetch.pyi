# No Python interface: other Cython modules use _prefetch.pxd.
