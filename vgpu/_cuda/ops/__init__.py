"""Facts about torch's ops, and the form in which the bridge shows a call to Python."""
