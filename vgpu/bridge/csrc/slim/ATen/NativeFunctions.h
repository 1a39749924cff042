// Empty on purpose: see ATen.h.
