"""The test suite. docs/testing.md says how to run it and how to add a case."""
