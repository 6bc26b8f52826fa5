"""Helpers for training frameworks, one module each."""
