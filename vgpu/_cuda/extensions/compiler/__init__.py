"""In place of nvcc. It runs as a program of its own, and never imports torch."""
