"""Chart descriptions, and their plotly and matplotlib renderers."""
