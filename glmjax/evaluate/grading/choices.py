"""Which letters a reply chooses, where one of lettered options is expected."""

import re

from glmjax.evaluate.grading.notation import NEGATIONS, UNSPACED, plain
from glmjax.evaluate.grading.statements import Statements

_EXPECTED = re.compile(r"\(?([A-Za-z])[).]?|[A-J](?:(?:, ?|,? and )[A-J])+")
_WORDLIKE = rf"[^\W{UNSPACED}]"
_LETTER = re.compile(rf"(?<!{_WORDLIKE})(?<![\\'])(?<!\w[.-])(?<!\d )[A-Za-z](?!{_WORDLIKE}|'\w|[+#]|[.-][A-Za-z])")
_NOT_AN_ARTICLE = r"is|was|seems|because|since|as|or|and|but|not|would|fits"
_ARTICLE = re.compile(rf"[AaI] (?!(?:{_NOT_AN_ARTICLE})\b)[a-z]|I was|a [A-Z\d]")
_NAMED = r"(?:[\s(\[\"']|option|choice|letter|选项)*"
_LINK = re.compile(rf"[ )\]]*(?:,? ?(or|and|或|和)(?: maybe| perhaps| possibly)?|[,/&]){_NAMED}", flags=re.IGNORECASE)
_DENIED_BEFORE = re.compile(rf"(?:{NEGATIONS}|rule out|eliminate)(?: be)?{_NAMED}$", flags=re.IGNORECASE)
_DENIED_AFTER = re.compile(r"\)? ?(?:(?:is|are) (?:not|wrong|incorrect|false)|isn't|cannot|错误|不正确|不对)|\)?\?")
_CHOSEN_BEFORE = re.compile(
    rf"(?:\b(?:choose|pick|select|go with|say|must be|so|it is|it's),?|选择?){_NAMED}$", re.IGNORECASE
)
_CHOSEN_AFTER = re.compile(r"\)? ?(?:(?:is|are) (?:the )?(?:correct|right|best|answer)|正确)")
_LABEL = re.compile(r"^[ (*-]*[A-J][).:]", flags=re.MULTILINE)
_RETRACTION = re.compile(r"\b(?:wait|actually|no,|i mean|on second thought)", flags=re.IGNORECASE)

# Matched at a letter. Beside a capital, a spaced dash or a slash is punctuation.
_OPERAND = re.compile(
    r"(?:(?<=[+^])|(?<=\+ )|(?<=\d[/*])|(?<=\}\{)|(?<=frac\{)|(?<=sqrt\{)).|.(?:\^| \+|[-/*]\d)"
    r"|(?:(?<=[-/*])|(?<=\w - ))[a-z]|[a-z](?:[/*]| - \w\b)|[k-z]!"
)


def is_formula(box: str, expected: str) -> bool:
    """Whether an expected small letter is a variable: the box holds mathematics, and names no option."""
    text = plain(box)
    is_labelled = re.search(r"^[a-j][).:]|(?<!\w)\([a-j]\)", text, flags=re.IGNORECASE)
    return bool(re.fullmatch("[a-z]", plain(expected)) and re.search(r"[\d\\^+*/|<>!-]", text) and not is_labelled)


def as_choice(expected: str) -> str | None:
    """Its letters in order, with commas, if the text is nothing else."""
    if not (match := _EXPECTED.fullmatch(plain(expected))):
        return None
    return match[1].upper() if match[1] else ", ".join(sorted(set(re.findall("[A-J]", match[0]))))


def choice_given(statements: Statements, expected: str) -> str | None:
    """In the form of `as_choice`; or joined by "or", if the reply does not decide."""
    lines = [statements.box] if statements.box else statements.announced
    for line in lines:
        if re.fullmatch("[A-J]{2,}", text := plain(line)):
            return ", ".join(sorted(text))
        if mentions := _mentions(text, expected):
            return mentions[-1 if _RETRACTION.search(text) else 0][0]
    if statements.box or not all(line.endswith(":") for line in lines):
        return None
    opening, ending = plain(statements.opening), plain(statements.ending)
    mentions = _mentions(ending, expected)
    for letters, before, after in reversed(mentions):
        if _CHOSEN_AFTER.match(after) or (_CHOSEN_BEFORE.search(before) and re.match(r"[).,!]| because|$", after)):
            return letters
    if len(_LABEL.findall(ending)) < 2:  # more is a list of the options
        for letters, before, after in _mentions(opening, expected)[:1]:
            is_label = re.fullmatch(_NAMED, before, flags=re.IGNORECASE) and re.match(r" ?[-).,:\n]|$", after)
            if is_label and not _RETRACTION.search(after):
                return letters
    if mentions and not re.search(r"\w", mentions[-1][2]):
        return mentions[-1][0]
    is_named = any(re.search(r"(?:\(|option |choice )$", before, flags=re.IGNORECASE) for _, before, _ in mentions)
    return mentions[0][0] if is_named and len({letters for letters, _, _ in mentions}) == 1 else None


def _mentions(text: str, expected: str) -> list[tuple[str, str, str]]:
    """Each letter or list of letters that is not denied, with the text before and after it."""
    groups: list[list[re.Match[str]]] = []
    for match in _LETTER.finditer(text):
        if match[0].upper() not in f"ABCDEFGHIJ{expected}" or _ARTICLE.match(text, match.start()):
            continue
        if _OPERAND.match(text, match.start()):
            continue
        if match[0].islower() and re.match(r" (?!or\b|and\b|is\b|because\b)[\w=]", text[match.end() :]):
            continue
        is_listed = groups and _LINK.fullmatch(text, groups[-1][-1].end(), match.start())
        if is_listed and not ("," in is_listed[0] and re.match(r" (?:is|was|has)\b", text[match.end() :])):
            groups[-1].append(match)
        else:
            groups.append([match])
    mentions = []
    for group in groups:
        before, after = text[: group[0].start()][-40:], text[group[-1].end() :]
        if not (_DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after)):
            undecided = re.search(r"\bor\b|[/或]", text[group[0].end() : group[-1].start()])
            letters = sorted({match[0].upper() for match in group})
            mentions.append(((" or " if undecided else ", ").join(letters), before, after))
    if len(mentions) > 1 and re.fullmatch(r"[).:] [^.,;\n]{1,60},? or \(?[A-J][).:].*", mentions[0][2]):
        mentions[0] = f"{mentions[0][0]} or {mentions[1][0]}", *mentions[0][1:]
    return mentions
