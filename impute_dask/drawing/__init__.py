"""HTML pages and SVG charts, with no script and nothing to fetch."""
