"""Passages, outlines and abstracts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from viking_ray.parsing import code, markdown, passages
from viking_ray.parsing.terms import count_terms

pieces = st.sampled_from(
    ["# H\n", "\n", "\r\n", "```\n", "===\n", "word ", "潮" * 400, "x" * 700, "def f():\n  ", "\t"]
)


@given(st.lists(pieces | st.text(max_size=5), max_size=40).map("".join), st.booleans())
def test_passages_cover_the_text_at_the_right_lines(text, as_code):
    data = text.encode()
    spans = passages.cut(data, code.outline(data, "python") if as_code else markdown.outline(text)).tolist()
    assert b"".join(b"".join(data[start:end].split()) for start, end, _, _ in spans) == b"".join(data.split())
    for start, end, first, last in spans:
        assert end - start <= passages.PASSAGE_BYTES
        assert data[start:end].decode() in "\n".join(text.split("\n")[first - 1 : last])


def test_markdown_is_cut_at_headings_but_not_at_comments_in_code():
    text = "---\nn: x\n---\n# Title\n## Sub\nA **bold** lead and [link](u). X\n\n```\n# no\n```\n\nOld\n---\ntext\n"
    outline = markdown.outline(text)
    assert (outline.abstract, outline.names) == ("Title: A bold lead and link.", ["Title", "Sub", "Old"])
    assert passages.cut(text.encode(), outline)[:, 2:].tolist() == [[1, 3], [4, 10], [12, 14]]


@pytest.mark.parametrize(
    ("language", "source", "names"),
    [
        ("python", "import os\n@wraps\ndef one(): ...\nclass Two:\n    def three(self): ...", "one Two three"),
        ("javascript", "let a = 1\nexport const one = () => 1\nclass Two {\nthree() {} }", "one Two three"),
        ("typescript", "let a = 1\nexport function one() {}\ninterface Two {}\ntype three = 1", "one Two three"),
        ("tsx", "let a = <b/>\nfunction one() {}\nenum Two {}\nconst three = () => <i/>", "one Two three"),
        ("go", "package a\nfunc one() {}\ntype Two struct{}\nfunc (t Two) three() {}", "one Two three"),
        ("rust", "use a;\nfn one() {}\nimpl Two {\nfn three() {} }", "one Two three"),
        ("java", "package a;\nenum one {}\nclass Two {\nvoid three() {} }", "one Two three"),
        ("c", "#ifndef A\nint *one(void) {}\nstruct Two { int a; };\nvoid three() {}\n#endif", "one Two three"),
        ("cpp", "int a;\ntemplate <class T> T one() {}\nclass Two {\nvoid three() {} };", "one Two three"),
    ],
)
def test_code_is_cut_at_definitions(language, source, names):
    outline = code.outline(source.encode(), language)
    assert (outline.names, outline.starts) == (
        names.split(),
        {1, 2 + (language == "python"), 3 + (language == "python")},
    )


def test_a_definition_keeps_its_comment_and_a_licence_is_no_abstract():
    body = "\tstep()\n" * 60
    source = f"// Copyright 2020\n\n// Package tide predicts high water. More.\npackage tide\nfunc A() {{\n{body}}}\n// B ebbs.\nfunc B() {{}}\n"  # noqa: E501
    outline = code.outline(source.encode(), "go")
    assert outline.abstract == "Package tide predicts high water."
    start, end, _, _ = passages.cut(source.encode(), outline)[-1]
    assert source[start:end] == "// B ebbs.\nfunc B() {}"


@pytest.mark.parametrize(
    ("one", "other"),
    [("maxLength", "MAX_LENGTH"), ("the running dogs", "run dog"), ("Café", "cafe\u0301"), ("ＡＢＣ", "abc")],
)
def test_spellings_of_one_word_give_the_same_terms(one, other):
    assert count_terms(one) == count_terms(other) != count_terms("")


def test_source_that_the_lexer_would_read_again_and_again_gets_no_outline():
    assert code.outline(b"int f() {}\n" + b"/* " * 30_000, "c") is None
    assert code.outline(b"int f() {}\n" * 3000, "c").names == ["f"] * 3000


@pytest.mark.parametrize(
    ("one", "other"),
    [("IL-6", "il6"), ("max-length", "maxlength"), ("e-mail", "email"), ("listVPCs", "vpc"), ("Bought", "buying")],
)
def test_spellings_of_one_word_meet(one, other):
    assert count_terms(other).keys() <= count_terms(one).keys()


def test_a_date_is_the_same_however_it_is_written():
    spellings = ["2023-05-08T10:00", "May 8, 2023", "the 8th of may 2023", "notes-2023-05-08.md"]
    shared = set.intersection(*(set(count_terms(text)) for text in spellings)) - set(count_terms("2023"))
    others = ["in May 2023", "8 May 1999", "2023-08-05", "8 of all us may not go in 2023"]
    assert [len(shared & set(count_terms(text))) for text in others] == [1, 1, 0, 0]


def test_a_conversation_is_cut_between_turns():
    def first_lines(*lines):
        text = "\n".join(lines)
        return passages.cut(text.encode(), markdown.outline(text))[:, 2].tolist()

    said = "and so on " * 16
    assert first_lines(*[f"Ann: {said}", f"**Bob**: {said}"] * 3) == [1, 3, 5]
    assert first_lines(*[f"Note: {said}"] * 5) == first_lines(*["Type: String", "Required: No"] * 20) == [1]
