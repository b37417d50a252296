"""Reading and writing text files, with errors that say what is wrong with them."""

import codecs
import contextlib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glmjax.errors import InputError

_log = logging.getLogger(__name__)
# Unicode, and the code pages that Windows saves in. With every encoding allowed, `£5` passes for a DOS file.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gb18030", "big5hkscs"]
_ENCODINGS += [f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))]
_ASCII_RUN = re.compile(rb"[\x01-\x7f]{24,}")
_SAMPLE_BYTES = 2000  # few, so that damage further on spoils its own line alone
_DAMAGE = re.compile("[\ud800-\udfff]")
_MARK_DAMAGE = "glmjax.mark"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udc00", error.end))
MAX_NESTING = 64
NOT_UNICODE = "the text is neither UTF-8 nor UTF-16: save the file as UTF-8"


def refuse_lfs_pointer(path: Path, first_bytes: bytes) -> None:
    if first_bytes.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in {path.parent}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error


def read_bytes(path: Path) -> bytes:
    with reading(path):
        content = path.read_bytes()
    refuse_lfs_pointer(path, content)
    return content


def decode(path: Path, content: bytes) -> str:
    """A file as people save it. What cannot be decoded stays in the text, where `is_damaged` finds it."""
    import chardet  # slow to import, and a checkpoint does without it

    # Long runs of ASCII would drown the few bytes that tell. An even number is cut from each, for UTF-16's sake.
    sample = _ASCII_RUN.sub(lambda run: run[0][: 10 + len(run[0]) % 2] + run[0][-10:], content, _SAMPLE_BYTES)
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # control characters make it answer None
    text = content.decode(encoding, _MARK_DAMAGE)
    if encoding not in ("utf-8", "utf-8-sig", "utf-16") and not text.isascii():
        as_utf8 = content.replace(b"\0", b"\xff").decode("utf-8", _MARK_DAMAGE)
        line, not_ascii = _damaged_line(as_utf8), len(as_utf8) - len(as_utf8.encode("ascii", "ignore"))
        if 3 * as_utf8.count("\udc00") <= not_ascii:  # UTF-8 with a damaged line: a code page would garble the rest
            return content.decode("utf-8-sig", _MARK_DAMAGE)
        words = re.findall(r"\w{0,8}[^\0-\x7f]\w{0,8}", sample[:_SAMPLE_BYTES].decode(encoding, _MARK_DAMAGE))
        _log.warning(
            "%s, line %d is not UTF-8 text, so the whole file is read as %s: if %r is wrong, save the file as UTF-8",
            *(path, line, encoding, " ".join(words[:6])),
        )
    return text


def is_damaged(text: str) -> bool:
    return not text.isascii() and bool(_DAMAGE.search(text))


def _damaged_line(text: str) -> int:
    return 1 + _DAMAGE.split(text, 1)[0].count("\n")


def refuse_damage(path: Path, text: str) -> None:
    if is_damaged(text):
        raise InputError(f"{path}, line {_damaged_line(text)}: {NOT_UNICODE}")


def read_saved_text(path: Path) -> str:
    """A file that a person saved, in any usual encoding."""
    refuse_damage(path, text := decode(path, read_bytes(path)))
    return text


def read_text(path: Path) -> str:
    """A file that a program wrote, such as a checkpoint's. It is Unicode, and no code page is guessed."""
    content = read_bytes(path)
    refuse_damage(path, text := content.decode(json.detect_encoding(content), _MARK_DAMAGE))
    return text


def read_json_object(path: Path) -> dict[str, Any]:
    return parse_json_object(str(path), read_text(path))


def parse_json_object(what: str, text: str | bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{what} must hold a JSON object")
    return content


def read_json_lines(path: Path) -> tuple[dict[int, Any], bytes]:
    """Each line's value, or None, by its number; and what there is of a last line that a kill or a full disk tore."""
    lines, values = read_bytes(path).split(b"\n"), dict[int, Any]()
    for number, line in enumerate(lines, start=1):
        try:
            values |= {number: json.loads(line)} if line.strip() else {}
        except (ValueError, RecursionError):
            if number == len(lines):
                return values, line
            values[number] = None
    return values, b""


def is_nested_too_deeply(value: Any) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_NESTING):
        if not level:
            return False
        children = (child for parent in level for child in (parent.values() if type(parent) is dict else parent))
        level = [child for child in children if type(child) in (dict, list)]
    return bool(level)


def json_line(value: Any, indent: int | None = None) -> str:
    # A lone surrogate has no UTF-8 form, so it goes back as the JSON escape that it came as.
    return json.dumps(value, ensure_ascii=False, indent=indent).encode(errors="backslashreplace").decode() + "\n"


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has all that it wants
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error


def replace_text(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
