"""Shows what the analyses return: on a terminal, as JSON, HTML and DOT. Users' text stays text in each."""
