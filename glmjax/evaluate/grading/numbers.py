"""Which number a reply gives, where a number is expected."""

import itertools
import re
from decimal import Decimal
from typing import NamedTuple

from glmjax.evaluate.grading.notation import NEGATIONS, REASONS, UNITS, UNSPACED, plain
from glmjax.evaluate.grading.statements import Statements

_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?:\\frac\{(-?\d{1,15})\}\{(\d{1,15})\}|(\d{1,15})/(\d{1,15})"
    r"|(?P<decimal>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?P<exponent>[eE][-+]?\d{1,3})?)\.? ?%?",
    flags=re.ASCII,
)
_DECIMAL_COMMA = re.compile(r"^(-?0|-?\d+(?=,\d\d?$)),(?=\d+$)")
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
_SCALE = re.compile(rf"(?<=\d) ?({'|'.join(_POWERS)})(?!-?[a-z])", flags=re.IGNORECASE)
_GREEK = "\u03b1-\u03c9"
_REWRITES = [
    (r"<<[^<>]*>>", ""),  # GSM8K's calculator notes, which models imitate
    (r"(?i)(?<=\d) ?per ?cent\b", "%"),
    (r"</?[a-z]+>|[-=]>|\b(?:USD|EUR|GBP|Rs\.?)(?=\d)|(?<=\d)(?:\^\{ ?(?:st|nd|rd|th) ?\}| ?\\Omega)", " "),
    (r"(?i)\b(?:minus|negative) (?=\d)|(?<=: )- (?=\d)", "-"),
    (r"(?i)^(?:more|greater) than", "x >"),
    (r"(?i)^(?:less|fewer) than", "x <"),
    (r"(?i)(?<=\d) or (?:more|greater|higher|above|less|fewer|lower|below)\b", "+"),
    (r"(?i)\bsquare root of (\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
    (r"(?i)\bcube root of (\d+(?:\.\d+)?)", r"\\sqrt[3]{\1}"),
    (r"(?<=\d) squared\b(?! (?!is\b)[a-z])", "^2"),
    (r"(?<=\d) cubed\b(?! (?!is\b)[a-z])", "^3"),
    (r"(?<=\d) ?x ?(?=\d)", r"\\times "),
    (r"(?<=\d)x(?= [a-z]{3})", " times"),
    (rf"(?i)(?:{NEGATIONS}) ?(?:be |equal to )?-?\d+(?:[.,/]\d+)*", "not"),
    (r"\.{2,}", ". "),
]
# What is left between the matches is mathematics, and so is the first group.
_PROSE = re.compile(
    rf"""(\\[a-zA-Z]+ | \.(?=\\overline|\\bar) | (?<=\d)[eE][-+]?\d+ | (?<=\d)[{_GREEK}](?![a-zA-Z])
      | (?<=[\d}}])(?!(?:{UNITS}|st|nd|rd|th|[ap]m)\b)[a-zA-Z]{{1,3}}(?![a-zA-Z.]?[a-zA-Z])
      | \b(?!(?:{UNITS})\b)[b-z](?![\w']|\.[a-z]|-[a-z]{{2}}) | \ba(?!\ ?[\w'.])
      | (?<![^\W\d])[a-zA-Z](?=\ ?\+|\ ?-\ ?[\da-z]\b(?!\ [a-z])) | (?<=\d/)[A-Z]\b
      | (?:(?<=[-+])|(?<=[-+]\ ))[a-zA-Z]{{1,2}}\b(?!\ ?[\w']) )
    | [{UNSPACED}] | [^\W\d_][^\W{UNSPACED}]*(?:['./][a-z]+)*(?:\^\{{?-?\d\}}?|-(?=\w))?
    | [,.;:](?!\d) | (?<!\d)[,:] | (?<=\d)\ (?=\d)(?!\d+/\d) | [^\w\ .,:!|%^=<>*/+(){{}}\[\]\\-]""",
    flags=re.VERBOSE,
)
_ASIDE = re.compile(r"(?<=[\w%}]) ?\((?=[^()]*[^\W\d]{2})[^()\\]*\)|(?<=[\w%}]) \([^()]*\)(?! ?[-+*/=^\\])")
_CLAUSE_END = re.compile(rf"[.;](?!\d)(?: |$)|, (?![-\d]|or\b|and\b|[a-z] ?=)|(?<![a-z])(?:{REASONS})(?![a-z])")
_PREAMBLE = re.compile(r"^(?:after|in|for|with|if|when|at|on|over) .*?, (?=.*\d)", flags=re.IGNORECASE)
_REASON_GIVEN = re.compile(r"(\d[^\d.\n]*?)(?<!and)(?<!but)(?<!so)(?<!then) (?:because|since) (?:[^.\n]|\.\d)*")
_LINK = re.compile(r" ?(?:[a-z]+ ?)??(?:,? ?(or|and|to|或|和)(?: maybe| perhaps| possibly)?|[,;]) ?| ", re.IGNORECASE)
_QUALIFIER = re.compile(r"[a-z] (?:per|in|for|after|over|on|of|at|every|each)\b", flags=re.IGNORECASE)
_SUM = re.compile(r"-?[\d., ()]+(?:(?:[-+*]|\\times|\\cdot|\\div)[\d., ()]+)+")
_TEXT = re.compile(r"\\(?:text[a-z]*|mathrm|mbox) ?\{[^{}]*\}")
_LETTER_UNIT = re.compile(r"\\text\{ ?(?![eik])[a-z]\}$")  # e, i and k change the value
_SHORT_WORDS = r"a[mnst]|b[ey]|i[fnst]|o[fnr]|to|so|up|no|he|we|pm|sq|cu|st|nd|rd|th"
# In a box, and outside its \text: what is no number, word or unit.
_ALGEBRA = re.compile(
    rf"""\\operatorname | \\log_ | [∛∜] | \b(?:arc)?(?:sin|cos|tan|cot)h?\b | \b(?:abc|xyz)\b
      | \d\ ?\((?![^()]*(?:%|(?<![\\a-z])[a-z]{{3}}))
      | \d(?![eE][-+]?\d)[a-zA-Z{_GREEK}](?![a-zA-Z]|/[a-z]|\.m)
      | (?<![\\a-zA-Z{_GREEK}'./])(?!(?:{UNITS}|(?i:{_SHORT_WORDS}))\b|[A-E]\)|(?:[aI]|US)\ [a-z]{{3}}|[eE][-+]?\d)
        [a-zA-Z{_GREEK}]{{1,2}}(?![a-zA-Z']|\.[a-zA-Z]|-[a-z]{{3}})""",
    flags=re.VERBOSE,
)
_BOLD = re.compile(r"(?<![\w*])\*\*(?=[^\s*])([^*]*)\*\*")
_COMPARISON = re.compile(r" ?(?:\w+ )?(?:more|fewer|less)\b")
_PREDICATE = re.compile(r" ?(?:(?:\w+ )?(?:is|are|was|were|will|remains?)|left|each|of|per|for)\b")
_EQUALS = re.compile(r"(?<![<>!])=")


class _Phrase(NamedTuple):
    gap: str  # the prose since the phrase before
    text: str
    unit: str  # the word after it
    rest: str  # the few words after it


def as_number(text: str) -> str | None:
    """The number in its plainest spelling, if the text is nothing else and has only one reading."""
    is_ambiguous = re.search(r"\d \d|\d[eE]", text) or _DECIMAL_COMMA.search(plain(text))
    return None if is_ambiguous else plainest(plain(text))


def plainest(text: str) -> str | None:
    """As `as_number`, for a reply. That is known to mean one number, so `3,5` and `3E8` are read too."""
    if not (number := _NUMBER.fullmatch(_DECIMAL_COMMA.sub(r"\1.", text))):
        return None
    if number["decimal"]:
        value = Decimal(number["decimal"].replace(",", "") + (number["exponent"] or ""))
    else:
        numerator, denominator = (Decimal(part) for part in number.groups()[1:5] if part)
        if not denominator:
            return None
        value = numerator / denominator
    digits = f"{value.copy_negate() if number['sign'] == '-' else value:f}" if value else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def numbers_given(statements: Statements, *, scaled: bool) -> list[str]:
    """Each a number or LaTeX. There are several if the reply lists them, or does not decide between them.

    Unless `scaled`, "million" is a unit like any other: the question may have asked for millions.
    """
    if statements.box:
        text = _prepared(_LETTER_UNIT.sub("", statements.box), scaled)
        if _ALGEBRA.search(_result(_prepared(_TEXT.sub(" text ", statements.box), scaled))):
            return [_result(text)]
        text = _ASIDE.sub("", text).rpartition(": ")[2]
        return [_value(phrase, boxed=True) for phrase in _leading(_phrases(text, True), boxed=True)] or [statements.box]
    for line in statements.announced:
        clauses = _CLAUSE_END.split(_PREAMBLE.sub("", _without_asides(_prepared(line, scaled))))
        candidates = [_from_bold(line, scaled), *(_phrases(clause, False) for clause in clauses)]
        if phrases := next(filter(None, candidates), None):
            return [_value(phrase, boxed=False) for phrase in _leading(phrases, boxed=False)]
    text = _REASON_GIVEN.sub(r"\1", _without_asides(_prepared(statements.around_last_digit, scaled)))
    phrases = _phrases(text, False)
    given = phrases[-1:]
    for before, after in reversed(list(itertools.pairwise(phrases))):
        if _link(before, after) not in ("or", "或"):
            break
        given.insert(0, before)
    return [_value(phrase, boxed=False) for phrase in given]


def is_unworked(text: str) -> bool:
    """A sum such as the question's own. Outside a box it is no answer, and it may be a range or a date."""
    return bool(_SUM.fullmatch(text))


def _result(text: str) -> str:
    return re.split(rf"{_EQUALS.pattern}|\\approx|: ", text)[-1].strip()


def _from_bold(line: str, scaled: bool) -> list[_Phrase]:
    """If the first sentence opens with words and has one bold number: its phrases from there, or from its list, on."""
    sentence = re.split(r"(?<=[.!?]) |(?<=[.!?]\*\*) | (?:because|since) ", line)[0]
    bold = [phrase for each in _BOLD.findall(sentence) for phrase in _phrases(_prepared(each, scaled), False)]
    if len(bold) != 1 or not sentence[:1].isalpha() or sentence.count("**") != 2 * len(_BOLD.findall(sentence)):
        return []
    phrases = _phrases(_without_asides(_prepared(sentence, scaled)), False)
    values, wanted = [_value(each, boxed=False) for each in phrases], _value(bold[0], boxed=False)
    if wanted not in values:  # it is denied, in an aside, or part of a calculation
        return []
    first = values.index(wanted)
    while first and _link(phrases[first - 1], phrases[first]) is not None:
        first -= 1
    return phrases[first:]


def _prepared(text: str, scaled: bool) -> str:
    text = plain(text)
    if scaled or re.search(rf"{_SCALE.pattern} ?\d", text):  # in "3 million 500 thousand", neither is a unit
        text = _SCALE.sub(lambda match: f"E{_POWERS[match[1].lower()]}", text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _without_asides(text: str) -> str:
    return shorter if re.search(r"\d", shorter := _ASIDE.sub("", text)) else text


def _phrases(text: str, boxed: bool) -> list[_Phrase]:
    """The stretches of mathematics that hold a digit."""
    masked = _PROSE.sub(lambda match: match[1] or "\0" * len(match[0]), text)
    if not boxed:  # an exclamation, a table's rule, and a dash or a list's bullet
        masked = re.sub(r"!(?!=)|\||(?<=\0 )- |(?<![^\0])- ", lambda match: "\0" * len(match[0]), masked)
    phrases, end = [], 0
    for match in re.finditer(r"[^\0 ](?:[^\0]*[^\0 ])?", masked):
        if re.search(r"\d", match[0]):
            unit = re.compile(r" ?([^\W\d]*)").match(text, match.end())
            rest = text[match.end() : match.end() + 40]
            phrases.append(_Phrase(text[end : match.start()], match[0], unit[1] if unit else "", rest))
            end = match.end()
    return phrases


def _link(before: _Phrase, after: _Phrase) -> str | None:
    """The word by which two phrases are listed together, or "" for none. "2 hours or 120 minutes" is no list."""
    if not (link := _LINK.fullmatch(after.gap)):
        return None
    word = (link[1] or "").lower()
    is_clause = _COMPARISON.match(after.rest) or (after.gap != ", " and _PREDICATE.match(after.rest))
    if "," in after.gap and word in ("", "and") and is_clause:  # "10, and 5 are left over"
        return None
    return None if word == "or" and before.unit.lower() != "or" and after.unit not in ("", before.unit) else word


def _leading(phrases: list[_Phrase], *, boxed: bool) -> list[_Phrase]:
    """The result of the first calculation, with whatever is listed beside it."""
    given = phrases[:1]
    for before, after in itertools.pairwise(phrases):
        link = _link(before, after)
        if link is None and _EQUALS.search(after.text):
            given[-1] = after
        elif (link is not None and given[-1] is before) or (
            boxed and not _QUALIFIER.search(after.gap) and not any(_EQUALS.search(each.text) for each in phrases)
        ):
            given.append(after)
    return given


def _value(phrase: _Phrase, *, boxed: bool) -> str:
    """Of an equation, its last side; but the first if that alone is worked out."""
    sides = [side for each in _EQUALS.split(phrase.text) if (side := _trimmed(each))]
    if not boxed and is_unworked(sides[-1]) and plainest(sides[0]):
        return sides[0]
    return sides[-1]


def _trimmed(text: str) -> str:
    text = re.sub(r"^(?:[ *)\]}_]|\\(?:approx|[rR]ightarrow|implies|therefore|to)\b)+", "", text).rstrip(" -*/([{\\_")
    if text.count(")") > text.count("(") or re.fullmatch(r"\([^(),]*\)?", text):
        text = text.removeprefix("(").removesuffix(")")
    return text.strip()
