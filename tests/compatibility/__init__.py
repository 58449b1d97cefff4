"""What users wrote and stored with release 0.1 keeps working. The data here never changes."""
