"""What only one device has."""
