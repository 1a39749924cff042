"""Changes to torch and other libraries that only the cards need."""
