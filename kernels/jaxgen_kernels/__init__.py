"""Kernels, their memory layouts and their derivatives. This package knows no model.

Each operation is a folder: the entry point, a `jax.numpy` reference, and a file per back end.
"""
