# No Python interface: other Cython modules use _courier.pxd.
