"""Where a reply states its answer. Only this file reads a whole reply, in linear time; the rest get short parts."""

import re
from collections import deque
from dataclasses import dataclass

_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\[\\{}]|[{}]")
_BOX_TOKENS = "<|begin_of_box|>", "<|end_of_box|>"
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$\\()\[\]{}]|text|quad)*+(?:,?[\s$\\]*+(or|and|或|和)|,)(?:[\s$\\()\[\]{}=]|text|quad|\b[a-z]\b)*+"
)
_HASHES = re.compile(r"^ *+#### *+(\S++) *+$", flags=re.MULTILINE)  # GSM8K's own mark, and no Markdown heading
_ANNOUNCEMENT = re.compile(
    r"(?:\b(?:answer|(?:correct|right|best) (?:option|choice))"
    r"(?:(?: to [^.\n]{1,60}?)? (?:is|(?:would|should|must) be)\b(?! (?:correct|right|wrong|incorrect|based)\b)"
    r"|[*\"]{0,2} ?[:\uff1a](?!\s{1,4}1\. \w|[* ]{0,4}\n[\s*#]{0,8}(?:1[.)] |step 1)))"
    r"|(?P<heading>^[#* ]{0,8}(?:final )?answer\*{0,2}$)|答案\*{0,2}(?:应该?)?[是为為:\uff1a]|[故应]选)"
    r"(?:[\s:\uff1a*]|\$\$|\\\[)*+",
    flags=re.IGNORECASE | re.MULTILINE,
)
# These three read a sentence in lower case, with `@` in the place of its announcement.
_REMARK = re.compile(
    r"(?:\b(?:this|wrong|incorrect|other|another|tempting|(?:verify|check|confirm)(?:ing)? (?:the|our|my))"
    r"|^\W*why\b.*)[ *]*@|@(?:the one|consistent|supported|reasonable|well.known)\b"
)
_CONDITION = re.compile(r"(?:\b(?:if|unless|otherwise|suppose|without)\b|^\W*had\b).*(?<!final )@")
_LATE_CONDITION = re.compile(r"@.*\b(?:if|unless|had|without)\b")

_SENTENCE_END = re.compile(r"[.!?]\**\s|\n")
_CORRECTION = re.compile(r"\b(?:wait|(?<![a-z] )actually|correction|oops|sorry|i mean|my mistake|second thought)\b")
_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,}")
_WORKING = re.compile(rf"^\d[.)] |\d.*=|{_WORD.pattern}.*\d")
_UP_TO_LAST_DIGIT = re.compile(r".*[\d¼-¾⅐-⅞]", flags=re.DOTALL)
_MOST_BOXES, _MOST_ANNOUNCEMENTS, _CONTEXT = 10, 8, 200


@dataclass(frozen=True)
class Statements:
    box: str | None  # the last one, or the last few if they are listed together
    announced: list[str]  # the lines after `####` and after "the answer is", the most binding first
    opening: str  # of the reply, or of what stands under its "Answer" heading
    ending: str
    around_last_digit: str


def statements_of(reply: str, reach: int) -> Statements:
    """Each part has about `reach` characters at most."""
    starts, opening = _announcements(reply)
    starts = [match.start(1) for match in deque(_HASHES.finditer(reply), 1)] + starts
    lines = (reply[start : start + reach].partition("\n")[0].strip() for start in starts)
    last_digit = match.end() if (match := _UP_TO_LAST_DIGIT.match(reply)) else 0
    box = _last_boxes(reply)
    return Statements(
        box=box[:reach] or None,
        announced=list(filter(None, lines)),
        opening=reply[opening : opening + reach].strip(),
        ending=reply[-reach:].strip(),
        around_last_digit=reply[max(last_digit - reach, 0) : last_digit + reach],
    )


def _announcements(reply: str) -> tuple[list[int], int]:
    """Where announced answers start, the latest first but asides last; and where the answer's section starts."""
    stated: list[int] = []
    asides: list[int] = []
    section = previous = 0
    for match in deque(_ANNOUNCEMENT.finditer(reply), _MOST_ANNOUNCEMENTS):
        before = reply[max(match.start() - _CONTEXT, previous) : match.start()].lower()
        previous, after = match.end(), reply[match.end() : match.end() + _CONTEXT]
        sentence = f"{_SENTENCE_END.split(before)[-1]}@{_SENTENCE_END.split(after)[0].lower()}"
        is_supposed = _CONDITION.search(sentence) or ("would" in match[0] and _LATE_CONDITION.search(sentence))
        if match["heading"]:
            stated, asides, section = [previous] if _is_value(after) else [], [], previous
        elif _REMARK.search(sentence):
            asides.append(previous)
        elif _CORRECTION.search(before):
            stated, asides = [previous], []
        else:
            (asides if is_supposed else stated).append(previous)
    return stated[::-1] + asides[::-1], section


def _is_value(section: str) -> bool:
    """Whether it opens with a bare value or a lettered option, or is one line that sets its value in bold."""
    line, _, rest = section.partition("\n")
    is_bare = len(_WORD.findall(line)) <= 3 and not _WORKING.search(line)
    return bool(is_bare or re.match(r"\(?[A-J][).*]", line) or ("**" in line and not rest.strip()))


def _last_boxes(reply: str) -> str:
    boxes = deque[tuple[int, int, int]](maxlen=_MOST_BOXES)  # where each starts, its content starts, and both end
    opened, depth = None, 0
    for match in _BRACES.finditer(reply):
        if len(match[0]) > 2:
            opened, depth = match, 1
        elif opened and not (depth := depth + (match[0] == "{") - (match[0] == "}")):
            if reply[opened.end() : match.start()].strip():
                boxes.append((opened.start(), opened.end(), match.start()))
            opened = None
    before, mark, rest = reply.rpartition(_BOX_TOKENS[0])
    content, closed, _ = rest.partition(_BOX_TOKENS[1])
    if mark and closed and not (boxes and boxes[-1][0] > len(before)):
        return content.strip()
    if opened or not boxes:  # one that was cut off takes back those before it
        return ""
    start, inside, end = boxes.pop()
    text = last = reply[inside:end].strip()
    while boxes and (link := _BETWEEN_BOXES.fullmatch(reply, boxes[-1][2] + 1, start)):
        start, inside, end = boxes.pop()
        if (earlier := reply[inside:end].strip()) != last:
            text = f"{earlier}{' or ' if link[1] in ('or', '或') else ', '}{text}"
    return text
