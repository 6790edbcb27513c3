"""Reports of results: in the terminal, in Markdown, and as one HTML file."""
