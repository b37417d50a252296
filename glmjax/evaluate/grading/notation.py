"""One spelling for what Markdown, LaTeX and Unicode each write in their own way."""

import re
import unicodedata

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han set no spaces between words
UNITS = (
    r"[kcdmnμ]?m|[kmμ]?g|m?[lLs]|[ht]|(?:hr|min|sec|day|wk|mo|yr|yd|lb|pc|pt|qt)s?|mp[hg]|kph|[rb]pm|ft|in|mi|oz|gal"
    r"|cc|ha|mol|atm|psi|k?cal|eV|dB|[kM]?Pa|[km]?[VWJNA]|[CFK]|[kMG]?Hz|kWh|[KMGT][Bb]"
)
REASONS = r"because|since|as|which|whereas|while|unlike|given|因为"
NEGATIONS = r"\b(?:not|cannot|never|neither|nor|rather than|instead of)\b|n't\b|不是|不选|并非|而非"

_BRACED = r" ?\{((?:[^{}]|\{[^{}]*\})*)\}"
_BEFORE_NFKC = [
    (r"[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}"),
    (r"[¼-¾⅐-⅞]", r" \g<0>"),
    ("[\uff0c、]", ", "),
    ("。", ". "),
    ("[\uff1b\uff01\uff1f]", r"\g<0> "),
]
_SYMBOLS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{FRACTION SLASH}": "/", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
    | {"\N{MULTIPLICATION SIGN}": r"\times ", "÷": r"\div ", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"≈": r"\approx ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "°": " ", "`": "", "\r": ""}
)
_AFTER_NFKC = [
    (r"(?<=[\w)])\*\*(?=\d)(?![^*\n]*\*\*)", "^"),
    (r"\*\*|__|(?<![\w)} ])\*|(?<= )\*(?=\S)|\*(?![\w( \\])", ""),
    (r"\{,\}", ","),
    (r"(?<!\\)\\!\s*|\\(?:left|right|displaystyle|[lL]arge|boxed(?= ?\d))(?![a-z])|\\?[$€£¥₹]", ""),
    (r"(?<!\\)\\[,;: ()\[\]]|\\(?:q?quad|thinspace)(?![a-z])|~|\^ ?(?:\\circ|\{\\circ\})|\\degree", " "),
    (rf"\\(?:mathbf|boldsymbol|bm|underline|boxed){_BRACED}", r"\1"),
    *[(rf"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|it|sf)|mbox){_BRACED}", r" \1 ")] * 2,  # they nest
    (r"\\([%&#])", r"\1"),
    (r"\\[dt]frac", r"\\frac"),
    (r"(?:√|\\?sqrt) ?\(((?:[^()]|\([^()]*\))*)\)|√ ?(\d+(?:\.\d+)?|[a-z])", r"\\sqrt{\1\2}"),
    (r"∛ ?(\d+(?:\.\d+)?)", r"\\sqrt[3]{\1}"),
    (r"(?<![\\a-zA-Z])(?:(?:sin|cos|tan|log|ln|exp)(?=[({]| \d++(?! [a-z]))|pi\b(?! [a-z]{2}))", r"\\\g<0>"),
    (r"[^\S\n]+", " "),
    (r" \^", "^"),
]
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,^_])[1-9]\d{0,2}(?:[ ']\d{3})+(?![\d/])")


def plain(text: str) -> str:
    """Without markup, currency signs or degree signs. Mathematics stays LaTeX."""
    for pattern, replacement in _BEFORE_NFKC:
        text = re.sub(pattern, replacement, text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _AFTER_NFKC:
        text = re.sub(pattern, replacement, text)
    return _SPACED_THOUSANDS.sub(lambda match: re.sub("[ ']", ",", match[0]), text).strip()
