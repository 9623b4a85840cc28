"""A record for people: the verdict, tables and charts, as HTML, Markdown, CSV and JSON."""
