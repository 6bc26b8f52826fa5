"""Views of a plan. Private."""
