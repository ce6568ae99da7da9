"""Results as JSON, terminal text, Markdown and HTML."""
