"""What makes a generation a reply in a chat: the thought that its template opened, and where a base model's ends."""

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.question import Output, Question
from latentfuse.replies import MAY_OPEN_A_TURN, after_thought, invented_turn
from latentfuse.runtime.endings import ended_at
from latentfuse.runtime.kv.context import Context

HEADING_TOKENS = 24  # a heading such as "### Question 12:" takes fewer


class Reply:
    """The rules for one question's replies."""

    def __init__(self, checkpoint: Checkpoint, question: Question) -> None:
        self._chat, self.question = checkpoint.chat, question
        between = self._chat.between_turns
        # A model that was tuned to chat stops at the token with which its template ends a turn.
        self.runs_on = self._chat.tokenizer is not None and not checkpoint.stop_ids.intersection(between[:1])
        self.stop_ids = checkpoint.stop_ids.union(between if self.runs_on else ())
        self.last_stop = sorted(checkpoint.stop_ids or self.stop_ids)[:1]
        self._opened = self._chat.opened_thought(question.thinking)

    def opening(self, prompt: Context) -> str:
        """The marker of a thought that is open at the end of `prompt`. The reply's text starts with it, so that
        whoever reads that text can tell an unfinished thought from an answer."""
        is_open = self._opened and after_thought(self._chat.decode(prompt.token_ids())) is None
        return self._opened if is_open else ""

    def has_ended(self, ids: list[int]) -> bool:
        """Whether the last token completes the heading of an invented turn. Most are ruled out with little decoding."""
        possible = self._chat.ends_a_heading(ids[-1]) and MAY_OPEN_A_TURN.search(
            self._chat.decode(ids[-HEADING_TOKENS:])
        )
        return bool(possible) and self._end(ids) is not None

    def ended(self, output: Output) -> Output:
        """With an invented turn replaced by a stop token, as if the model had stopped by itself."""
        ids = output.token_ids
        if not self.runs_on or (end := self._end(ids)) is None:
            return output
        return ended_at(output, max(end, 1), self._chat, self.last_stop)

    def _end(self, ids: list[int]) -> int | None:
        return invented_turn(self._chat.decode(ids), self.question.statement)
