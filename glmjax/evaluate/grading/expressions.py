"""Which expression a reply gives, where mathematics other than a plain number is expected."""

import re

from glmjax.evaluate.grading.notation import NEGATIONS, UNSPACED, plain
from glmjax.evaluate.grading.statements import Statements

_SHORT_WORDS = "is|it|of|to|so|be|we|in|at|as|by|if|on|an|[kcm]m|kg|ft"
_WORD = (
    rf"[{UNSPACED}]+|(?<![\\\w{{^*/+=(-])(?!(?:or|and)\b)(?:[^\W\d_]{{3,}}|(?i:{_SHORT_WORDS}))(?:'[a-z]+)?\b"
    r"(?! ?[+*/^]|\()|(?<=[kcm]m)\^\{?\d\}?"
)
_PROSE = re.compile(rf"((?:{_WORD}|[.:;](?!\S)| \((?=[a-z]{{3,}} )|\n)+)")
_LOOSE_ENDS = re.compile(r"^(?:[ ,:]|or\b|and\b)+|(?:[ ,]|\bor|\band)+$")
_MATHEMATICS = re.compile(
    r"\\[a-zA-Z{]|[\w)] ?[=<>^]+ ?[-\w({]|^[(\[{]? ?-?[\d.]+(?:/\d+)?(?:, ?-?[\d.]+(?:/\d+)?)+ ?[)\]}]?$"
    r"|^(?=.*(?:\d[a-z(!]|[\w)] ?[+*] ?[\w(]|[a-z)] ?[-/] ?[\d(]|\d[-/ ]+[a-z(]"
    r"|\b[a-z] ?[-/] ?[a-z]\b|\d \d+/\d|^-[a-z]))"
    r"[a-z\d ()+*/.,!-]+$"
)


def is_mathematics(expected: str) -> bool:
    """A date, a time or a name such as `C++` or `utf-8` is not, though a parser would make a sum of it."""
    text = plain(expected)
    is_quantity = re.fullmatch(r"[\d.,]+ ?(?:[a-z]{2,}(?:\^\{?\d\}?)?|[a-z]+/[a-z]+)| ?[\d.,]+ [a-z]", text)
    has_words = re.search(rf"[{UNSPACED}]|(?<![\\a-zA-Z{{])(?!and\b)[^\W\d_]{{4}}", text) and "\\" not in text
    is_product = re.fullmatch(r"\d+(?!st|nd|rd|th|[ap]m|[kcm][mgl]|ft|lb|oz)[a-z]{2,3}", text)
    is_name = re.fullmatch(r"[a-z]{3}-[\d.]+[a-z]?", text)
    return bool(_MATHEMATICS.search(text)) and not (has_words or is_name) and bool(is_product or not is_quantity)


def expression_given(statements: Statements) -> str | None:
    if statements.box:
        return without_units(statements.box)
    for line in statements.announced:
        if expressions := _expressions(line):
            return expressions[0]
    return next(reversed(_expressions(statements.ending)), None)


def without_units(text: str) -> str:
    bare = re.sub(r"(?<=\S)[ ~]?\\(?:text|mbox|mathrm) ?\{[a-zA-Z /.]{2,}\}(?:\^\{?\d\}?)?$", "", text.strip())
    return plain(text if re.search("illion|thousand", text) else bare).removesuffix(".")


def _expressions(text: str) -> list[str]:
    """The stretches between the words, but for those that are denied."""
    parts, expressions, prose = _PROSE.split(plain(text)), [], ""
    for part, words in zip(parts[::2], [*parts[1::2], ""], strict=True):
        if re.search(r"[\d\\^+=<>*/-]", part):
            if not re.search(rf"(?:{NEGATIONS})$", prose):
                expressions.append(_LOOSE_ENDS.sub("", part))
            prose = ""
        prose = words or prose
    return expressions
