import pytest

from broker.catalog.patterns import Pattern
from broker.model.errors import (
    InvalidRequestError,
)


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        (r"^(?!amq\.).*", "orders", "amq.gen-1"),
        (r"\.eu\.", "shop.eu.orders", "shop.us.orders"),
        (r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", "0" * 8 + "-0000" * 4 + "0" * 8, "0" * 36),
        (r"^\Qshop.eu\E\z", "shop.eu", "shopXeu"),
        (r"^[\Q^]-\E]+$", "^-]", "A"),
        ("(?x) ^ orders \\. (eu | us) [ ] $ # regions", "orders.eu ", "orders. eu "),
        ("^((?x) a b ) c$", "ab c", "abc"),
        (r"^(?'part'\w+)-\k<part>-\g{-1}-\g1$", "a-a-a-a", "a-a-a-b"),
        (r"^(?<digit>\d)\g<digit>$", "12", "1a"),
        (r"^\x{41}\o{102}\cI\e$", "AB\t\x1b", "x{41}"),
        (r"^\my\_queue\H\N$", "my_queue-1", "my_queue 1"),
        ("[[:<:]]eu[[:>:]]", "shop.eu", "shop.europe"),
        ("^order{s}$", "order{s}", "ordex"),
        (r"^lo\g1$", "log1", "log"),  # PCRE refuses it, but the first release may have stored it.
        ("(*UTF8)(?U)^(?>a+)a$", "aa", "aaa"),
    ],
)
def test_usual_patterns_match_anywhere_unless_anchored(text, inside, outside):
    assert (Pattern(text).search(inside), Pattern(text).search(outside)) == (True, False)


@pytest.mark.parametrize(
    "text",
    [
        "(",
        "(" * 2000 + ")" * 2000,
        "a" * 5000,
        "a{99999999}",
        "((a{900}){900}){900}",
        "(?x)(a{900}) {900}",
        "(?xu)(a{900}) {900}",
        "(?x)(a{900})\\E #\n {900}",
    ],
    ids=lambda text: text[:20],
)
def test_a_pattern_that_is_malformed_or_huge_once_compiled_is_refused(text):
    with pytest.raises(InvalidRequestError, match="invalid pattern"):
        Pattern(text)


def test_names_that_backtrack_do_not_spoil_a_pattern_for_the_others():
    pattern = Pattern(r"^(a|aa)+(?=b)\1$|^orders$")
    assert {pattern.search("a" * 200 + "c") for _ in range(50)} == {None}
    assert pattern.search("orders")
