"""What the other layers stand on: system calls, errors, sizes, and best fit over address ranges."""
