"""The operators' values: a folder for each, and the tests that all of them pass."""
