# No Python interface: other Cython modules use _registry.pxd.
