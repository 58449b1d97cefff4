"""Benchmarks of pyops beside its peers. `make bench` runs them."""
