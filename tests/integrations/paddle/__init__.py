"""pyops.paddle."""
