"""Ruling out texts that a pattern cannot match, without reading them.

A text's signature has a bit set for each four bytes in a row, in lower case. A match holds the pattern's literal
parts, so a text that lacks one of their bits has none. Whatever is not plainly a literal is a gap, which asks nothing.
"""

import re
from functools import reduce

import numpy as np

from viking_ray.index.postings import Array
from viking_ray.limits import MIB

GAP = b"\n"
_MOST_ALTERNATIVES = 16
_LARGEST_BYTES = 4 * MIB  # Signing takes twenty times a text's size in memory.
_TOKENS = re.compile(
    r"(?P<flags>\(\?[-a-zA-Z]*\))"
    r"|(?P<open>\((?:\?(?:P?<[^>]*>|[-a-zA-Z]*:))?)|(?P<close>\))|(?P<bar>\|)"
    r"|(?P<repeat>[*+?]|\{\d+,?\d*\})"
    # ASCII, and scripts that have no case.
    r"|(?P<literal>\\[ -/:-@\[-`{-~]|(?![\\^$.\[{])[ -~\u3040-\u9fff\uac00-\ud7a3])"
    r"|\[\^?+\]?+(?:\\.|[^\]])*+\]|\\[pPx]\{[^}]*\}|\\[pP].|\\x..|\\\d+|\\.|.",
    re.DOTALL,
)


def signature(text: bytes) -> bytes:
    if len(text) > _LARGEST_BYTES:
        return b"\xff"
    text = text.lower()
    if not text.isascii():  # The Kelvin sign and the long s are the only others that RE2 folds to ASCII.
        text = text.replace("\u212a".encode(), b"k").replace("\u017f".encode(), b"s")
    hashes, bits = _hashes(text), np.zeros((len(text) // 12 + 32 | 1, 8), bool)
    bits[hashes % len(bits), hashes >> 29] = True
    return np.packbits(bits, bitorder="little").tobytes()


class Sieve:
    def __init__(self, pattern: str) -> None:
        """The pattern is valid for RE2."""
        alternatives = [GAP] if "\\Q" in pattern or "[:" in pattern else _alternatives(pattern)
        self._probes = [
            [(own, 1 << (own >> 29)) for part in each.lower().split(GAP) if part for own in _hashes(part).tolist()]
            for each in alternatives
        ]
        self.selective = all(self._probes)

    def passes(self, signature: bytes) -> bool:
        size = len(signature)
        for probes in self._probes:
            for place, bit in probes:
                if not signature[place % size] & bit:
                    break
            else:
                return True
        return False


def _hashes(text: bytes) -> Array:
    """Of the four bytes at every offset."""
    return np.ndarray(max(len(text) - 3, 0), "<u4", text, strides=1) * np.uint32(0x9E3779B1)


def _alternatives(pattern: str) -> list[bytes]:
    """Every match is one of these, with anything in its gaps."""
    groups: list[list[list[list[bytes]]]] = [[[]]]  # The open ones: their branches, as atoms, as alternatives.
    for token in _TOKENS.finditer(pattern):
        match token.lastgroup:
            case "open":
                groups.append([[]])
            case "close":
                closed = _spelled(groups.pop())
                groups[-1][-1].append(closed)
            case "bar":
                groups[-1].append([])
            case "repeat":
                groups[-1][-1][-1:] = [[GAP]]
            case "literal":
                groups[-1][-1].append([token[0][-1].encode()])
            case None:
                groups[-1][-1].append([GAP])
    return _spelled(groups.pop())


def _spelled(branches: list[list[list[bytes]]]) -> list[bytes]:
    def extended(starts: list[bytes], atom: list[bytes]) -> list[bytes]:
        ends = atom if len(starts) * len(atom) <= _MOST_ALTERNATIVES else [GAP]
        return [start + end for start in starts for end in ends]

    found = [each for atoms in branches for each in reduce(extended, atoms, [b""])]
    return found if len(found) <= _MOST_ALTERNATIVES else [GAP]
