"""Watching the prompt that a revision's server makes of a conversation."""
