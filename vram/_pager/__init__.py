"""Decides which frames of a pool are in RAM, and moves the others to and from the spill file."""
