"""One file for each format. Private."""
