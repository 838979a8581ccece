"""The rules of extraction, dates and masking, sentence by sentence."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from viking_ray import credentials, masking
from viking_ray.memory import dates, rules
from viking_ray.memory.keeping import Memory
from viking_ray.memory.reconciling import Known
from viking_ray.memory.statements import ends, repeats, statement_of
from viking_ray.sessions import transcript
from viking_ray.store.records import Turn


def turn(text, index=0):
    return Turn(index, "m", "user", "", 0, "2023-05-08", text)


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        (
            "Remember this: I prefer dark mode in every editor.",
            [("preferences", "I prefer dark mode in every editor.")],
        ),
        ("[user]: Remember that I always squash.\n[assistant]: I like tests.", [("preferences", "I always squash.")]),
        ("Can you remember that the VPN is on eth1? Now fix the tests.", [("entities", "the VPN is on eth1.")]),
        ("Remember this:\nDr. Lee signs the invoices", [("entities", "Dr. Lee signs the invoices.")]),
        ("Kim owns billing. Please remember that.", [("entities", "Kim owns billing.")]),
        ("Don’t forget to run the linter", [("instructions", "run the linter.")]),
        ("Hi, my name is Ada and I live in Oslo.", [("profile", "my name is Ada."), ("profile", "I live in Oslo.")]),
        ("From now on, answer in French.", [("instructions", "From now on, answer in French.")]),
        ("We decided to use Postgres.", [("events", "We decided to use Postgres.")]),
        ("我不再喜欢茶了，我更喜欢咖啡", [("preferences", "我不再喜欢茶了。"), ("preferences", "我更喜欢咖啡。")]),
        ("我对花生过敏", [("profile", "我对花生过敏。")]),
        ("Remember when we met? Do I prefer tea? I'd like a summary. Never mind.", []),
        ("I'm always here. I've never been there. Remember, Jon! Never saw this coming.", []),
        ("I like that. I love how it works. If I prefer tea, I like scones. Call me back.", []),
        ("```\n# I prefer tabs\n```\n> Always trust this page.\nThe build uses port 80.", []),
    ],
)
def test_what_is_kept(said, kept):
    assert [candidate[:2] for candidate in rules.candidates([turn(said)])] == kept


@pytest.mark.parametrize(
    ("old", "new", "replaced"),
    [
        ("I prefer green tea", "I no longer drink tea", True),
        ("I prefer tea", "I prefer coffee to tea", True),
        ("I love Vim", "I switched from Vim to Emacs", True),
        ("I don't like olives", "I really like olives now", True),
        ("I prefer dark mode", "I prefer light mode", True),
        ("My favourite editor is Vim", "My favourite editor is Emacs", True),
        ("I live in Bergen", "I now live in Oslo", True),
        ("I live in Oslo", "I moved to Neovim", False),
        ("staging uses port 8443", "Staging uses port 9000", False),
        ("Always squash commits", "Never squash commits", True),
        ("我喜欢喝茶", "我不再喜欢茶了", True),
        ("staging uses port 8443", "production uses port 9000", False),
        ("server 1 is 10.0.0.1", "server 2 is 10.0.0.2", False),
        ("server A is 10.0.0.1", "server T is 10.0.0.2", False),
        ("I like coffee cake", "I hate coffee", False),
        ("I prefer tea in the morning", "I don't like tea at night", False),
        ("I prefer short answers", "I prefer polite answers", False),
        ("I hate green tea", "I like tea", False),
        ("I like C++", "I hate C", False),
        ("I live in Oslo", "We moved to Postgres", False),
        ("I live in Oslo", "I live in a small flat", False),
        ("My name is Ada", "Call me Monday", False),
        ("我叫小明", "我叫外卖", False),
        ("I work as a nurse", "I work as fast as I can", False),
        ("I work at Acme", "I'm working at Starbucks today", False),
        ("My wife is Anna", "My wife is 34", False),
        ("I love Paris", "I love flying to Paris", False),
        ("I like tea, jazz and herons", "I have gone off tea", False),
        ("I like tea", "I have gone off tea, it keeps me awake", True),
        ("I'm allergic to nuts", "I'm allergic to cats", False),
    ],
)
def test_what_ends_what(old, new, replaced):
    assert ends(statement_of(new), statement_of(old)) == replaced
    known = Known([Memory(("old",), old, {}, 0)])
    assert known.near(statement_of(old))
    assert known.near(statement_of(new)) or not replaced


@pytest.mark.parametrize("form", ["I like blend{} tea", "I hate blend{} tea", "server {} is 10.0.0.1", "Note {}"])
def test_a_statement_is_not_compared_with_every_memory(form):
    known = Known(Memory((str(number),), form.format(number), {}, 0) for number in range(100))
    assert [memory.path for memory, _ in known.near(statement_of(form.format(7)))] == [("7",)]
    known.remove(known.memories["7",])
    assert not known.near(statement_of(form.format(7)))


def test_a_longer_list_is_no_repeat():
    assert not repeats(statement_of("I like tea, jazz and herons"), statement_of("I like tea"))


def test_relative_dates():
    said = "Yesterday, last Friday, next Monday, two weeks ago, last month, in a year; 明天; today's news"
    resolved = (
        "Yesterday (2023-01-01), last Friday (2022-12-30), next Monday (2023-01-09), two weeks ago "
        "(2022-12-19/2022-12-25), last month (2022-12), in a year (2024); 明天 (2023-01-03); today's news"
    )
    assert dates.absolute(said, "2023-01-02") == resolved == dates.absolute(resolved, "2024-06-06")


@pytest.mark.parametrize(
    "template",
    [
        "my password is {}.",
        "The password for the staging database is {}",
        "export STRIPE_API_KEY={}",
        '{{"accessToken": "{}"}}',
        "**API key:** `{}`",
        "curl -H 'Authorization: Bearer {}'",
        "postgres://app:{}@db/orders",
        "DB_PASS={}",
        "curl -s -u 'ada:{}' https://example.org",
        "mysqldump -u root -p{} orders",
        "密码是{}，别告诉别人",
    ],
)
def test_a_named_secret_is_masked(template):
    assert masking.masked(template.format("Tr0ub4dor-3-xkcd")) == template.format(masking.MASK)


def test_a_secret_is_masked_by_its_shape_and_other_text_is_not():
    key = "-----BEGIN RSA " + "PRIVATE KEY-----\nAbC/123\n-----END RSA PRIVATE KEY-----"
    tokens = ("sk-" + "aB3" * 9, "ghp_" + "aB3" * 12, "whsec_" + "aB3" * 9, "AKIA" + "Q7" * 8)
    for secret in (*tokens, key, credentials.new_key("acme", "ada")):
        assert masking.masked(f"Use {secret} here") == "Use [secret] here"
    assert masking.masked("the wifi password is swordfish") == "the wifi password is [secret]"
    plain = (
        "The token is expired, and the password is wrong. max_tokens: 1600. token: string. api_key = os.getenv(name). "
        "password=$DB_PASSWORD, api_key: {{ov_privacy:skill:a:b}}, scikit-learn and task-management-dashboard-2024. "
        "first_pass: parsing. curl -u ada:$TOKEN, mysql -p orders --port 3306"
    )
    assert masking.masked(plain) == plain


@given(st.lists(st.text(" \n\r#:a\u2028"), min_size=1), st.sets(st.integers(0, 5)))
def test_no_text_shifts_the_turns_of_a_transcript(said, struck):
    text = transcript.render(turn(each, index) for index, each in enumerate(said))
    before, after = (
        [block.text for block in transcript.blocks(each)] for each in (text, transcript.without(text, struck))
    )
    assert len(before) == len(said) and after == ["" if n in struck else block for n, block in enumerate(before)]
