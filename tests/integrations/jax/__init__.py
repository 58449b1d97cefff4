"""pyops.jax."""
