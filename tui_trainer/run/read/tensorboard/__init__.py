"""Reads the scalars in other programs' TensorBoard folders, and never writes there."""
