"""Builds that others have published: conda-forge's, and upstream's own."""
