"""Reading what users hand us."""
