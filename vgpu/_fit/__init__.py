"""What `vgpu fit` adds to the process that runs the script. `job` and the guard on files need no torch."""
