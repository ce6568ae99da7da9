"""Pure logic: no git, no files, no terminal."""
