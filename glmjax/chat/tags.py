"""The tags that GLM writes around reasoning and tool calls, and how to find them in text that arrives in pieces."""

import re

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
KEY, END_KEY = "<arg_key>", "</arg_key>"
VALUE, END_VALUE = "<arg_value>", "</arg_value>"
CALL_TAGS = (CALL, END_CALL, KEY, END_KEY, VALUE, END_VALUE)
TAGS = (THINK, END_THINK, *CALL_TAGS)

_ANY_TAG = re.compile(f"({'|'.join(TAGS)})")
_TAG_BEGINNINGS = {tag[:length] for tag in TAGS for length in range(1, len(tag))}


class TagSplitter:
    def __init__(self) -> None:
        self._tail = ""  # may yet turn out to begin a tag

    def split(self, text: str, *, last: bool) -> list[str]:
        """Whole tags, and the text between them."""
        text, self._tail = self._tail + text, ""
        if not last and text[(at := text.rfind("<")) :] in _TAG_BEGINNINGS:
            text, self._tail = text[:at], text[at:]
        return [piece for piece in _ANY_TAG.split(text) if piece]
