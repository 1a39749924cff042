# No Python interface: other Cython modules use _notice.pxd.
