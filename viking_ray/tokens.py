"""Token budgets. The reader's tokenizer is not known, so this is an estimate; docs/search.md says how close it is."""

import string

_WORDS, _DIGITS = (string.ascii_letters + " ").encode(), string.digits.encode()


def count(text: str) -> int:
    """Each character has a price, so a text never counts for more than its pieces do."""
    plain = text.encode("ascii", "ignore")
    marks = len((others := plain.translate(None, _WORDS)).translate(None, _DIGITS))
    hundredths = 22 * (len(plain) - len(others)) + 80 * (len(others) - marks) + 42 * marks
    return (hundredths + 99) // 100 + len(text) - len(plain)
