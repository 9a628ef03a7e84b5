"""PERT in JAX."""
