"""BERT's tokens, a word at a time: the tokenizer takes microseconds for each word, and most words recur."""

import re
from functools import reduce
from operator import iadd

from tokenizers import Tokenizer

# It never joins text across these blanks or an ASCII mark, except in a control token such as [SEP].
_WORDS = re.compile(r"[^ \t\r\n!-/:-@\[-`{-~]+|\[[A-Z]+\]|[^ \t\r\n]")
_MOST_WORDS, _LONGEST_KEPT = 50_000, 40


class WordPieces(dict[str, list[int]]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def of(self, text: str) -> list[int]:
        return reduce(iadd, map(self.__getitem__, _WORDS.findall(text)), [])

    def __missing__(self, word: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(word, add_special_tokens=False).ids
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_KEPT:
            self[word] = tokens
        return tokens
