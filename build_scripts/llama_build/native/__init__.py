"""Building libllama and its programs."""
