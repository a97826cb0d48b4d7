"""Shows a plan to people: as text for a terminal, and as a page for a notebook."""
