"""Turning a Hugging Face model into a vocabulary with one revision's own converter."""
