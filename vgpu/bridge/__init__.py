"""The C++ bridge between torch and the pool, and its builder. Private to this project."""
