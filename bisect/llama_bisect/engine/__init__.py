"""The one pipeline under `run` and `timeline`: endpoints, search, confirm, explain."""
