"""In place of CUDA's runtime: the part in Python. The part that runs kernels is in ../csrc."""
