"""Watching any shell command, run with one revision's programs first on PATH."""
