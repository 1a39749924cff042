# No Python interface: other Cython modules use _os.pxd.
