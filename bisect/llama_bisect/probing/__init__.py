"""Finding out what one revision, or the reference, does with some cases."""
