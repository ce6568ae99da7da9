"""Oracles that take one stage of a server's work apart from the others."""
