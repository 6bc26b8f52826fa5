"""Small helpers for messages."""


def count_of(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 step" and "1,200 steps"."""
    plural = noun + ("es" if noun.endswith("ch") else "s")
    return f"{number:,} {noun if number == 1 else plural}"
