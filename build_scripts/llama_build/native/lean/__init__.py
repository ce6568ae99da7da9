"""Builds of only the part of llama.cpp that a probe needs, from cached objects."""
