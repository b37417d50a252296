"""Tasks that come from files: GSM8K, a user's questions, and texts to score."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from glmjax.errors import InputError, first_line
from glmjax.evaluate.grading.numbers import as_number
from glmjax.evaluate.items import Item
from glmjax.io.records import Record, convert_each, read_records, warn_of_unread
from glmjax.io.textfiles import read_saved_text

_log = logging.getLogger(__name__)
# Cobbe et al., "Training Verifiers to Solve Math Word Problems", OpenAI, 2021. MIT licence.
_GSM8K = "openai/gsm8k", "main/test-00000-of-00001.parquet"
_INSTRUCTION = "\n\nEnd your reply with the final answer, a number, in \\boxed{}."
_AFFIXES = "+-\N{MINUS SIGN}$€£¥% \N{NO-BREAK SPACE}"
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)(\d+|\d{1,3}([\s'\u2019.]\d{3})+),\d+(E[+-]\d+)?")
_DECIMAL_POINT = re.compile(r"(?![1-9]\d{0,2}\.\d{3}$)\d+\.\d+")
_SPACED = re.compile(r"\d{1,3}([ ']\d{3})+(\.\d+)?")  # or a list
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}(,\d{3}|(\.\d{3})+)")
# As programs write it. `2e-1` may be algebra, and `3E8` hexadecimal.
_SCIENTIFIC = re.compile(r"-?\d+(\.\d+[eE][+-]?\d{1,3}|E[+-]\d{1,3}|e[+-]\d{2,3})")
_ROUNDED_BY_EXCEL = re.compile(r"\d\.\d{5}E\+\d\d")


def gsm8k(path: Path | None) -> list[Item]:
    return custom(path or _download_gsm8k(), numbers_only=True)


def custom(path: Path, *, numbers_only: bool = False) -> list[Item]:
    records = read_records(path)
    decimal_commas = _may_have_decimal_commas(records)

    def problem(record: Record) -> tuple[str, str]:
        question, expected = _text(record, "question"), _expected(record, decimal_commas)
        if numbers_only and as_number(expected) is None:
            raise InputError("a GSM8K answer ends with #### and a number; for others, use `custom`")
        return question + _INSTRUCTION * numbers_only, expected

    warn_of_unread(records, ["question", "answer"])
    return _items(records, problem, "")


def texts(path: Path) -> list[Item]:
    """A .txt file is one text. Records without any text are skipped: corpora are full of them."""
    if path.suffix.lower() == ".txt":
        records = [Record(str(path), {"text": re.sub(r"\r\n?", "\n", read_saved_text(path))})]
    else:
        records = read_records(path)
    numbered = (replace(each, fields=each.fields | {"id": each.id_or(index)}) for index, each in enumerate(records))
    if not (filled := [each for each in numbered if str(each.fields.get("text", "?")).strip()]):
        raise InputError(f"{path} holds no text")
    if len(filled) < len(records):
        _log.warning(
            "%s: %d of %d records hold no text, and are skipped", path, len(records) - len(filled), len(records)
        )
    warn_of_unread(records, ["text"])
    return _items(filled, lambda record: (_text(record, "text", strip=False), None), None)


def _items(
    records: list[Record], read: Callable[[Record], tuple[str, str | None]], expected_if_bad: str | None
) -> list[Item]:
    items = []
    for index, (record, found) in enumerate(zip(records, convert_each(records, read), strict=True)):
        name = given if type(given := record.id_or(index)) is int else str(given)
        items.append(
            Item(name, "", expected_if_bad, str(found)) if isinstance(found, InputError) else Item(name, *found)
        )
    return items


def _text(record: Record, name: str, *, strip: bool = True) -> str:
    if name not in record.fields:
        raise InputError(f"no field is named {name}, only: {', '.join(record.fields) or 'none'}")
    value = record.fields[name]
    if isinstance(value, float) and math.isfinite(value):
        value = f"{Decimal(repr(value)):f}"  # without an exponent
    if value is None or not str(value).strip():
        raise InputError(f"the {name} is empty")
    if not isinstance(value, str | int):
        raise InputError(f"the {name} must be text or a number, not {str(value)[:40]}")
    return str(value).strip() if strip else str(value)


def _may_have_decimal_commas(records: list[Record]) -> bool:
    """Spreadsheets set cells apart by semicolons where the comma is the decimal sign."""
    cells = [each.fields.get("answer", "").rpartition("####")[2].strip(_AFFIXES) for each in records if each.separator]
    semicolons = any(each.separator == ";" for each in records)
    return any(map(_DECIMAL_COMMA.fullmatch, cells)) or (semicolons and not any(map(_DECIMAL_POINT.fullmatch, cells)))


def _expected(record: Record, decimal_commas: bool) -> str:
    expected = _text(record, "answer").rpartition("####")[2].strip()
    if not expected:
        raise InputError("the answer is empty after ####")
    digits = expected.strip(_AFFIXES)
    if _DECIMAL_COMMA.fullmatch(digits) or _SPACED.fullmatch(digits):
        raise InputError(f"the answer {expected} is ambiguous: write a number as 1234.5, and a list as 12, 5")
    if decimal_commas and _THOUSANDS_OR_DECIMALS.fullmatch(digits):
        raise InputError(
            f"the answer {expected} is ambiguous in a table that may have decimal commas: write 1234 or 1.2340"
        )
    if _ROUNDED_BY_EXCEL.fullmatch(digits):
        raise InputError(f"the answer {expected} looks rounded by a spreadsheet: write all its digits")
    return f"{Decimal(expected):f}" if _SCIENTIFIC.fullmatch(expected) else expected


def _download_gsm8k() -> Path:
    import huggingface_hub  # slow to import

    try:
        return Path(huggingface_hub.hf_hub_download(*_GSM8K, repo_type="dataset"))
    except Exception as error:  # the hub's, its HTTP client's and its downloader's errors share no narrower base
        raise InputError(
            f"downloading {_GSM8K[0]} from Hugging Face failed; --data takes a local copy: {first_line(error)}"
        ) from error
