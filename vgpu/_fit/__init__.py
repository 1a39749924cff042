"""What `vgpu fit` adds to the process that runs the script. Only `job` may be imported without torch."""
