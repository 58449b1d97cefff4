"""Tests of pyops.torch. They skip without PyTorch."""
