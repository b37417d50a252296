"""Whether a reply gives a short text as its answer, and does not merely mention it."""

import itertools
import re

from glmjax.evaluate.grading.notation import NEGATIONS, REASONS, UNSPACED, plain
from glmjax.evaluate.grading.statements import Statements

_PUNCTUATION = r"\s.,;:!?*_\"'(){}\[\]“”«»„《》「」『』·—…¿¡।؟\u2018"
_LETTER = rf"[^\W_{UNSPACED}]"
_TOKEN = re.compile(rf"\d+(?:[.,:/-]\d+)*|[^\W\d_{UNSPACED}]+|(?<!\w)-|[^{_PUNCTUATION}-]")
_VERDICTS = {"yes": True, "true": True, "no": False, "false": False}
_COPULA = r"(?:\b(?:is|are|was|were|be|it's)\b|[是为為叫は])"
_BREAK = r"[,;(—]| - |\bbut\b|而(?=是)"
_SENTENCE_END = r"(?<!\b\w)(?<!\b(?:dr|mr|ms|st|mt))[.!?](?: |$)|\n"
_FILLERS = r"sure|well|so|then|therefore|thus|of course|clearly|in fact|i think|i believe"
# Before a name, these make another name of it.
_ALTERS = r"\b(?:no|non|anti|new|(?:north|south|east|west)(?:ern)?|near|except|than|or|and|maybe)[ -]|[/不非或和]"
_CLOSES = re.compile(rf"[\"'”»》」』*_}}\] ]*(?:$|[,.;:!()\n—]|- |です|(?:{REASONS}|{NEGATIONS})(?![a-z]))")
_LISTS_MORE = re.compile(
    r"[\"', (]*(?:or|and|或)(?![a-z])(?! (?:it|its|not|this|that)\b)|, \w+(?:,? (?:or|and) |, )\w+\.?$"
)
_RETRACTION = re.compile(
    r"\b(?:wait|actually|however|(?<=[.!?] )but|but (?:it|the|in|i)|no,|wrong|incorrect|i mean)(?!\w)|但|其实"
)


def gives_phrase(statements: Statements, expected: str) -> tuple[str | None, bool]:
    """What the reply states, and whether that is the expected text."""
    marked = statements.box or next((line for line in statements.announced if not line.endswith(":")), None)
    stated, wanted = marked or statements.ending, _folded(expected)
    opening, ending = _folded(marked or statements.opening), _folded(stated)
    if not (pattern := _pattern(wanted)):  # the text is all punctuation
        return stated or None, stated.split()[-1:] == expected.split()
    verdict = re.match(r"\W*(yes|no|true|false)(?: ?[-,.;:!\n—(]|$)(?! ?(?:or|and)\b)", opening)
    if verdict and wanted.rstrip(".") in _VERDICTS and not re.search(r"\b(?:wait|actually)\b", opening):
        return stated, _VERDICTS[verdict[1]] == _VERDICTS[wanted.rstrip(".")]
    is_first = any(_opens_with(*around, is_marked=bool(marked)) for around in _occurrences(pattern, opening))
    is_settled = marked and not _RETRACTION.search(ending)  # by its first sentence
    is_last = any(
        _ends_with(clauses, lead, after)
        for clauses, lead, is_first_sentence, after in _occurrences(pattern, ending)
        if is_first_sentence or not is_settled
    )
    return stated or None, is_first or is_last


def _folded(text: str) -> str:
    text = re.sub(r"\b(?:[a-z]\.)+[a-z]\b", lambda initials: initials[0].replace(".", ""), plain(text).casefold())
    return text.replace("&", "and")


def _pattern(expected: str) -> re.Pattern[str] | None:
    """Matches the expected words and symbols under any punctuation, with or without an article."""
    if not (tokens := _TOKEN.findall(re.sub(r"^(?:the|an?) (?=\w\w)", "", expected))):
        return None
    pattern = re.escape(tokens[0])
    for before, token in itertools.pairwise(tokens):
        are_words = re.fullmatch(rf"[^\W\d{UNSPACED}]{{2}}|\d\d", before[-1] + token[0])
        pattern += f"[{_PUNCTUATION}-]{'+' if are_words else '*'}{re.escape(token)}"
    if re.match(f"[{UNSPACED}]", tokens[0]):
        start = f"(?:(?<![{UNSPACED}])|(?<=[是为為叫在于於即は]))"
    else:
        start = rf"(?<!{_LETTER})(?<![-+])(?<!\d[.,:/])"
    return re.compile(rf"{start}{pattern}(?!{_LETTER}|[.,:/]\d)")


def _occurrences(pattern: re.Pattern[str], text: str) -> list[tuple[list[str], str, bool, str]]:
    """Where it is asserted: the sentence's earlier clauses, its own so far, whether no sentence precedes, the rest."""
    found, matches = [], list(pattern.finditer(text))
    for match in matches[:1] + matches[1:][-3:]:
        *sentences, sentence = re.split(_SENTENCE_END, text[: match.start()])
        *clauses, lead = re.split(_BREAK, sentence)
        lead, after = re.sub(r"(?:\b(?:the|an?) |[\s\"'“«《「『*_\[{])+$", " ", lead), text[match.end() :]
        is_aside = (clauses or re.search(_COPULA + ".* (?:because|since) ", lead)) and re.search(
            rf"(?:^ ?(?:{REASONS})|because|since)(?![a-z])", lead
        )
        if re.search(rf"{NEGATIONS}|(?:{_ALTERS}) ?$", lead) or is_aside or _LISTS_MORE.match(after):
            continue
        asserted = [each for each in clauses if not re.search(rf"{NEGATIONS}|^\W*(?:{_FILLERS})?\W*$", each)]
        is_first = all(re.fullmatch(rf"\W*(?:{_FILLERS})?\W*", each) for each in sentences)
        found.append((asserted, lead.strip(), is_first, after))
    return found


def _opens_with(clauses: list[str], lead: str, is_first_sentence: bool, after: str, *, is_marked: bool) -> bool:
    if clauses or not is_first_sentence or _RETRACTION.search(after):
        return False
    if _CLOSES.match(after):
        return is_marked or not lead or bool(re.search(f"{_COPULA}$", lead))
    return not lead and bool(re.match(r" (?:is|was|are|were) (?:the|correct|right)\b|是", after))


def _ends_with(clauses: list[str], lead: str, after: str) -> bool:
    if re.search(f"{_COPULA}$", lead) and _CLOSES.match(after) and not _RETRACTION.search(after):
        return not re.search(rf"(?:{_SENTENCE_END})\W*\w", after)
    if not re.fullmatch(f"[{_PUNCTUATION}]*", after) or "?" in after:
        return False
    if not clauses or re.search(_COPULA, lead) or re.fullmatch(rf"(?:{_FILLERS}|actually)\b.*|.*:", lead):
        return True
    # In "It is Lyon, south of Paris" and in "Lyon, Paris", the answer has been given before.
    return len(clauses[-1].split()) > 1 and not any(re.search(_COPULA, each) for each in clauses)
