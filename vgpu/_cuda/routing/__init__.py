"""What the bridge is told of each op, and the Python that it calls back."""
