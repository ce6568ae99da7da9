"""Revisions of a git repository: the clone of the user, or our own of a URL."""
