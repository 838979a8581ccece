"""Signatures may only save work: grep must find what RE2 finds in every file."""

import random
import sys

import pytest
import re2

from viking_ray import SyncOpenViking
from viking_ray.errors import InvalidArgument
from viking_ray.index.signatures import Sieve, signature

WORDS = [
    "abca",
    "ABC",
    "asks",
    "a\u017f\u212as",
    "kKs",
    "bc",
    "Éte",
    "éte",
    "中文字",
    "a.c",
    "]",
    "{01}",
    "12",
    "|",
    " ",
]
SYNTAX = str.split(
    r"| | | ( ( ) ) (?: (?i) (?-i) (?i: (?s) (?P<n> (?<m> * + ? *? {2} {0} {0,1} {1,} {,2} {01} . ^ $ \b \A \z \w \S "
    r"\. \| \( \] \Q \E \C \pL \p{Han} \PL \x61 \x{212a} \141 \n \r [ ] [a-c] [^a] []|a] [^]|] [\]|(] [[:alpha:]|] "
    r"[+-[:alpha:]"
)


def compiled(pattern, ignoring_case):
    options = re2.Options()
    options.case_sensitive, options.log_errors = not ignoring_case, False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error:
        return None


def text_from(chance):
    return "".join(chance.choices([*WORDS, *"abcks", "\n", "\r\n"], k=chance.randrange(1, 12)))


def pattern_from(chance):
    def part():
        if chance.random() < 0.15:
            return f"({pattern_from(chance)})"
        return chance.choice(WORDS if chance.random() < 0.6 else SYNTAX)

    return "".join(part() for _ in range(chance.randrange(6)))


def test_no_text_that_matches_is_ruled_out():
    chance = random.Random(1)
    texts = [text_from(chance).encode() + b"-" * chance.choice([0, 0, 0, 600]) for _ in range(60)]
    signatures = list(map(signature, texts))
    matched = ruled_out = 0
    for pattern in (pattern_from(chance) for _ in range(5000)):
        if regex := compiled(pattern, chance.random() < 0.5):
            sieve = Sieve(pattern)
            for text, signed in zip(texts, signatures, strict=True):
                found, passes = bool(regex.search(text)), sieve.passes(signed)
                assert passes or not found, (pattern, text)
                matched += found and sieve.selective
                ruled_out += not passes
    assert matched > 2000 and ruled_out > 50_000


def test_every_character_that_folds_to_a_literal_is_signed_as_it():
    others = "".join(chr(point) for point in range(128, sys.maxunicode + 1) if not 0xD800 <= point < 0xE000)
    assert re2.findall("(?i)[ -~]", others) == ["\u017f", "\u212a"]
    caseless = "[\u3040-\u9fff\uac00-\ud7a3]"
    assert re2.sub(f"(?i){caseless}+", "", others) == re2.sub(f"{caseless}+", "", others)


@pytest.mark.parametrize("pattern", ["needle", r"def \w+_needle\(", "(?i)NEE(dle|ded)s?", "pins|needle", "针线"])
def test_a_text_without_the_literals_is_ruled_out(pattern):
    assert not Sieve(pattern).passes(signature(b"def hay_stack(): pass"))


def test_grep_gives_the_lines_that_re2_matches(tmp_path):
    chance, root = random.Random(2), "viking://resources/r"
    files, compared = {}, 0
    with SyncOpenViking(tmp_path, embedder="static") as client:
        for _ in range(4):
            written = {f"{root}/{chance.randrange(3)}/{chance.randrange(9)}": text_from(chance) for _ in range(20)}
            client.batch_write(root, [{"uri": uri, "content": text} for uri, text in written.items()])
            files |= written
            for pattern in (pattern_from(chance) for _ in range(150)):
                regex = compiled(pattern, ignoring_case := chance.random() < 0.5)
                if not pattern or any(whole in pattern for whole in (r"\A", r"\z", r"\C", r"\n")):
                    continue  # These see past a line.
                if not regex:
                    with pytest.raises(InvalidArgument):
                        client.grep(root, pattern)
                    continue
                expected = [
                    (uri, number, line)
                    for uri, text in sorted(files.items())
                    for number, line in enumerate(text.replace("\r\n", "\n").removesuffix("\n").split("\n"), 1)
                    if regex.search(line.encode())
                ]
                found = client.grep(root, pattern, ignoring_case).matches
                assert [(match.uri, match.line, match.content) for match in found] == expected, pattern
                compared += bool(expected)
    assert compared > 100
