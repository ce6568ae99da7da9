"""Compare two runs operation by operation, each operation with the same inputs on both sides."""
