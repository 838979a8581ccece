from hypothesis import given, settings
from hypothesis import strategies as st

from viking_ray.models import wordpiece
from viking_ray.models.minilm import MiniLM

# Blanks that BERT drops instead of splitting at, control tokens, lone accents, and a word too long for it.
AWKWARD = ["[SEP]", "[sep]", "[X]", "[", "]", "SEP", "\x0b", "\x1c", "\x85", "\xa0", "\0", "\u0301", "İΣ", "中文", "≠"]
TEXTS = st.lists(st.sampled_from([*AWKWARD, " ", "\n", "##", "_", "ing", "play", "a" * 60]) | st.text(max_size=3))


@settings(max_examples=500)
@given(TEXTS.map("".join))
def test_words_give_the_tokens_of_the_whole_text(text):
    model = MiniLM("", 1)
    assert model.pieces.of(text * 2) == model.tokenizer.encode(text * 2, add_special_tokens=False).ids


def test_few_words_are_kept_and_no_long_ones(monkeypatch):
    monkeypatch.setattr(wordpiece, "_MOST_WORDS", 10)
    pieces = MiniLM("", 1).pieces
    pieces.of(" ".join([*map(str, range(95)), "x" * 50]))
    assert list(pieces) == ["90", "91", "92", "93", "94"]
