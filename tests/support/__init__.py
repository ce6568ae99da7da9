"""Inputs and helpers that the tests make for themselves."""
