"""Fused attention: which kernel a card picks, and those kernels on the CPU."""
