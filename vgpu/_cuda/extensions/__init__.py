"""Builds and runs a program's own CUDA C++ on the host. Only a program that builds or loads some imports this."""
