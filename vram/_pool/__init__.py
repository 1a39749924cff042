"""Where the bytes are: a pool's blocks, arenas and pager under one lock."""
