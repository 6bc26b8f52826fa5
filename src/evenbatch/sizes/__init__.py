"""Sizes from files. Private."""
