"""The text of a growing answer, at a cost for each token that does not grow with it."""

import re
from collections.abc import Callable, Sequence

# The start of a line that may yet turn out to be a heading such as "Question 2:" or "User:".
_UNSETTLED = re.compile(r"\s*(?:\n[ \t>#*\[]*[A-Za-z]{0,11} ?\d*[*\]]*|[AHU][A-Za-z]{0,8})?\Z")
LONGEST_WAIT = 16  # tokens; bytes that have not become a character by then never will


class Detokenizer:
    """With `hold_headings`, it keeps back the few characters that could be the start of an invented turn."""

    def __init__(self, decode: Callable[[Sequence[int]], str], hold_headings: bool = False) -> None:
        self._decode, self._hold_headings = decode, hold_headings
        # Tokens from `_start` to `_read` have been given out. They are decoded again with the new ones, since a
        # tokenizer drops a space at the start of a text.
        self._start = self._read = 0
        self._held = ""

    def new_text(self, ids: list[int]) -> str:
        """What `ids`, the whole answer so far, adds to the text of the calls before."""
        known, text = self._decode(ids[self._start : self._read]), self._decode(ids[self._start :])
        waiting = len(ids) - self._read
        if (len(text) <= len(known) or text.endswith("\ufffd")) and waiting < LONGEST_WAIT:
            return ""
        read = len(ids)
        if text.endswith("\ufffd"):  # its last three bytes may still become a character
            read -= 3
            if not text.startswith(shorter := self._decode(ids[self._start : read])):
                return ""
            text = shorter
        self._start, self._read = self._read, read
        text = self._held + text[len(known) :]
        unsettled = _UNSETTLED.search(text, max(len(text) - 40, 0)) if self._hold_headings else None
        end = unsettled.start() if unsettled else len(text)
        self._held = text[end:]
        return text[:end]
