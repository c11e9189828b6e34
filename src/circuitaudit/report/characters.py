"""Users' text, made fit to be shown."""

import re

# Control characters, and those that reverse the text after them, numbers included.
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# How cautions and advice quote a key of the study. Splitting by it gives the keys at odd places.
QUOTED_KEY = re.compile(r"`([a-z_]+(?::? \w+)?)`")


def visible(text: str) -> str:
    """Line breaks stay."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, most: int) -> str:
    """Cut in the middle, since names often differ only at their ends."""
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}…{text[-half:]}"
