"""Watching the tokens that a revision makes of a text."""
