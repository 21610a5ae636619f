"""Runs at a glance: plotly figures, one HTML page that holds them, and text for the terminal."""
