"""The text of a growing answer, at a cost for each token that does not grow with it."""

from collections.abc import Callable, Sequence

LONGEST_WAIT = 16  # tokens; bytes that have not become a character by then never will


class Detokenizer:
    """With `by_line`, it keeps back the last line that has any text, which may yet be cut as an invented turn.

    It always keeps back the last `hold` characters, which could be the start of a stop string.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], by_line: bool = False, hold: int = 0) -> None:
        self._decode, self._by_line, self._hold = decode, by_line, hold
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
        end = len(text[: text.rstrip().rfind("\n") + 1].rstrip()) if self._by_line else len(text)
        end = min(end, max(len(text) - self._hold, 0))
        self._held = text[end:]
        return text[:end]
