"""Figures and HTML reports, generated only from the files in a run directory."""
