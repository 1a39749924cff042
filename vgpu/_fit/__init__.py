"""What `vgpu fit` adds to the process that runs the script. Only `job` and `files` may be imported without torch."""
