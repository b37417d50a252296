"""Finds the answer in a reply, and says whether it is the expected one."""

import re
from decimal import Decimal
from importlib.metadata import version

from glmjax.evaluate.grading.choices import as_choice, choice_given, is_formula
from glmjax.evaluate.grading.expressions import expression_given, is_mathematics, without_units
from glmjax.evaluate.grading.mathematics import are_equal
from glmjax.evaluate.grading.notation import UNITS, plain
from glmjax.evaluate.grading.numbers import as_number, is_unworked, numbers_given, plainest
from glmjax.evaluate.grading.phrases import gives_phrase
from glmjax.evaluate.grading.statements import Statements, statements_of

# Raise the number with any change that can alter a verdict. Stored replies are then graded again.
GRADER = f"glmjax 3, math-verify {version('math-verify')}"
_MOST_EXTRA_CHARACTERS = 1000  # by which an answer may be longer than the expected one
_QUANTITY = re.compile(rf"(.*\d) ?(?:{UNITS})(?:\^\{{?\d\}}?|/[a-z]+)?")


def grade(content: str, expected: str) -> tuple[str | None, bool]:
    """The reply's answer, and whether it is right."""
    longest = len(expected) + _MOST_EXTRA_CHARACTERS
    statements = statements_of(content, 2 * longest)  # so an answer that this cuts short is still too long
    answer, correct = _by_kind(statements, expected, longest)
    if not correct:  # whatever the rules for its kind make of it, the expected text itself is right
        for stated in (content.strip(), statements.box or next(iter(statements.announced), "")):
            if len(stated) <= longest and _is_same_text(stated, expected):
                return stated, True
    return answer, correct


def _is_same_text(stated: str, expected: str) -> bool:
    first, second = (plain(text).casefold().removesuffix(".") or text.strip() for text in (stated, expected))
    return bool(first) and first == second


def _by_kind(statements: Statements, expected: str, longest: int) -> tuple[str | None, bool]:
    if statements.box and len(statements.box) > longest:
        return statements.box, False
    if as_number(expected) is not None:
        readings = dict.fromkeys(tuple(numbers_given(statements, scaled=scaled)) for scaled in (True, False))
        verdicts = [_by_value(given, plain(expected), longest, bool(statements.box)) for given in readings]
        return max(verdicts, key=lambda verdict: verdict[1])
    is_variable = is_formula(statements.box or "", expected)
    if (letters := as_choice(expected)) and not is_variable:
        answer = choice_given(statements, letters)
        return answer, answer == letters
    if is_variable or is_mathematics(expected):
        if (answer := expression_given(statements)) is None:
            return None, False
        return answer, len(answer) <= longest and are_equal(without_units(expected), answer)
    answer, correct = gives_phrase(statements, expected)
    return answer, correct or _only_lacks_the_unit(statements, expected)


def _by_value(given: tuple[str, ...], expected: str, longest: int, boxed: bool) -> tuple[str | None, bool]:
    answer = ", ".join(dict.fromkeys(plainest(each) or each for each in given)) or None
    is_readable = 0 < sum(map(len, given)) <= longest and len(set(given)) <= 3
    return answer, is_readable and all(_is_number(each, expected, boxed) for each in dict.fromkeys(given))


def _is_number(given: str, expected: str, boxed: bool) -> bool:
    if r"\approx" in given:
        exact, _, rounded = given.rpartition(r"\approx")
        return any(_is_number(side.strip(), expected, boxed) for side in (rounded, exact.partition(r"\approx")[0]))
    if (number := plainest(given)) is None:
        return bool(re.search(r"\d", given)) and (boxed or not is_unworked(given)) and are_equal(expected, given)
    wanted = plainest(expected)
    assert wanted is not None
    percent_signs = given.endswith("%") - expected.endswith("%")  # 25% is 25, and it is 0.25
    if number == wanted or (percent_signs and Decimal(number).scaleb(-2 * percent_signs) == Decimal(wanted)):
        return True
    may_be_rounded = re.search("/|frac", given + expected) and "." in given + expected
    return bool(may_be_rounded) and are_equal(expected, given)


def _only_lacks_the_unit(statements: Statements, expected: str) -> bool:
    quantity = _QUANTITY.fullmatch(plain(expected))
    number = as_number(quantity[1] if quantity else without_units(expected))
    stated = statements.box or next(iter(statements.announced), statements.ending)
    return number is not None and as_number(stated) == number
