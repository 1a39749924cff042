"""Reads a memory snapshot, and turns it into the steps that the program took."""
