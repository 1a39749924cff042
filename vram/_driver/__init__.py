"""Takes the place of the CUDA driver's library. It is here because it is compiled when vram is installed."""
