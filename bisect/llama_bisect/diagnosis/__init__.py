"""What `diagnose` watches of a line, and how the endpoints compare in each stage."""
