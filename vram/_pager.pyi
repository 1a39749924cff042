# No Python interface: other Cython modules use _pager.pxd.
