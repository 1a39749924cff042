"""Shows a report as text or as a page."""
