"""The operations of glmjax. Each is declared by its reference in plain JAX, and has kernels registered under it.

This package knows arrays, never models or requests. It is internal: its functions change with the kernels.
"""
