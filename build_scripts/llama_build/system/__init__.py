"""What depends on the operating system: process trees, signals and limits."""
