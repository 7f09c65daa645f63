"""The frozen model as the judge of its own answers, on several criteria that share one prefill."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING

from latentfuse.methods.settings import Settings, setting
from latentfuse.question import Compute, Output, Question
from latentfuse.replies import THOUGHT_MARKERS, after_thought

if TYPE_CHECKING:
    from torch import Tensor

    from latentfuse import Model
    from latentfuse.runtime.kv.context import Context

FINAL_ANSWER = "Is the final answer correct?"
COMPREHENSION = "Does the response understand what is asked?"
CALCULATION = "Are all its calculations right?"
FORMAT = "Is the answer in the requested format?"
CLARITY = "Does it state one clear final answer?"
COMPLETENESS = "Does it reach a final answer?"

REQUESTS = {"logits": "Reply Yes or No.", "written": 'Check briefly, then end with "Verdict: Yes" or "Verdict: No".'}


@dataclass(frozen=True)
class Judged(Settings):
    """The settings of a method that has its answers judged."""

    criteria: dict[str, float] | None = setting(None, "yes/no questions about an answer, each with its weight")
    verdicts: str = setting("logits", "read P(yes) from the logits, or decode a verdict", choices=tuple(REQUESTS))
    verdict_tokens: int = setting(256, "the cap on a written verdict", least=1)
    judge: Callable[[str, str], float] | None = setting(None, "your own Q(question, answer), from 0 to 1")

    def __post_init__(self) -> None:
        super().__post_init__()
        name, criteria = type(self).__name__, self.criteria
        if self.judge is not None and not callable(self.judge):
            raise ValueError(f"{name}'s judge must be a function of the question and the answer, not {self.judge!r}")
        if self.judge is not None and (criteria is not None or self.verdicts != "logits"):
            raise ValueError(f"{name}'s judge replaces the model's own; leave out criteria and verdicts")
        if criteria is not None and not (
            isinstance(criteria, Mapping)
            and criteria
            and all(isinstance(text, str) and isinstance(weight, Real) for text, weight in criteria.items())
            and all(0 < weight < math.inf for weight in criteria.values())
        ):
            raise ValueError(
                f'{name}\'s criteria must give questions weights above 0, as {{"Is it right?": 1}}, not {criteria!r}'
            )


def read_verdict(text: str) -> float | None:
    """1 or 0 from the last "Verdict: ...", or else from a Yes or No that is the reply's first clause."""
    text = re.sub(r"\\(?:boxed|text\w*)", "", after_thought(text) or "")
    # Not "Yes or No", "Yes/No", or the request's own words in quotes.
    words = re.findall(r"(?<![\"'`])verdict(?: is)?\W*(yes|no)\b(?!\W*(?:or|if)\b| */)", text, re.IGNORECASE)
    if not re.search(r"verdict\W*:", text, re.IGNORECASE):
        words = words or re.findall(r"\A\W*(yes|no)\b(?! *[\w/])", text, re.IGNORECASE)
    return float(words[-1].lower() == "yes") if words else None


class Judge:
    """Scores one question's answers. With `pass_marks`, a criterion counts as 1 from its mark up, and as 0 below."""

    def __init__(
        self,
        settings: Judged,
        criteria: Mapping[str, float],
        question: Question,
        model: Model,
        pass_marks: Sequence[float] = (),
    ) -> None:
        self._settings, self._criteria, self._pass_marks = settings, settings.criteria or criteria, pass_marks
        self._question, self._model = question, model.named("judge")
        self.calls = self.unreadable = 0  # answers judged, and verdicts that said neither Yes nor No

    async def quality(self, answers: Sequence[Output]) -> list[float]:
        """Q of each answer: the weighted mean of its scores."""
        self.calls += len(answers)
        if self._settings.judge is not None:
            asked = self._question.transcript + self._question.statement
            return [_finite(self._settings.judge(asked, answer.text)) for answer in answers]
        table, weights = await self.scores(answers), self._criteria.values()
        if marks := self._pass_marks:
            table = [[float(score >= mark) for score, mark in zip(row, marks, strict=True)] for row in table]
        return [math.fsum(s * w for s, w in zip(row, weights, strict=True)) / math.fsum(weights) for row in table]

    async def scores(self, answers: Sequence[Output]) -> list[list[float]]:
        """[answer][criterion], from 0 to 1."""
        if not answers:
            return []
        model, count = self._model, len(self._criteria)
        prompts = self._prompts(answers)
        if self._settings.verdicts == "written":
            flat = await model.gather(self._written(*prompt) for prompt in prompts)
        else:
            flat = self._yes_shares(await model.gather(self._reply_state(*prompt) for prompt in prompts))
        return [flat[first : first + count] for first in range(0, len(flat), count)]

    def _prompts(self, answers: Sequence[Output]) -> list[tuple[Context, list[int]]]:
        """For each answer and criterion: a context that holds the answer, and the tokens that ask about it."""
        model, (head, gap, tails) = self._model, self._layout
        room = max(self._room(tails) - len(head) - len(gap), 1)
        # As ids, so that nothing is tokenised again; without markers, so that an answer cannot end the turn.
        # Of an answer that leaves no room for the review, the judge reads the end.
        texts = ([token for token in answer.token_ids if token not in self._markers][-room:] for answer in answers)
        return [(context, tail) for context in (model.context(head, text + gap) for text in texts) for tail in tails]

    def _room(self, tails: list[list[int]]) -> int:
        """The positions that are left for what precedes a criterion."""
        written = self._settings.verdict_tokens if self._settings.verdicts == "written" else 0
        return self._model.room - max(map(len, tails)) - written

    @cached_property
    def _layout(self) -> tuple[Context, list[int], list[list[int]]]:
        """What precedes an answer, what follows it, and each criterion up to the start of the reply."""
        chat, request = self._model.chat, REQUESTS[self._settings.verdicts]
        asked = self._question.transcript + self._question.prompt
        start = f"Review this response.\n\nQuestion:\n{asked}\n\nResponse:\n{chat.CUT}\n\n{chat.CUT}"
        pieces = [chat.pieces([{"role": "user", "content": f"{start}{text} {request}"}]) for text in self._criteria]
        return self._model.context(pieces[0][0]), pieces[0][1], [tail + self._closing for _, _, tail in pieces]

    @cached_property
    def _closing(self) -> list[int]:
        """Ends a thought that the template opens. The model would start to think in it, and not say Yes or No."""
        chat = self._model.chat
        opened = chat.opened_thought(False).strip()
        return chat.encode(f"\n{THOUGHT_MARKERS[opened]}\n\n") if opened else []

    @cached_property
    def _markers(self) -> frozenset[int]:
        return self._model.stop_ids.union(self._model.chat.special_tokens)

    @cached_property
    def _yes_and_no(self) -> tuple[Tensor, int]:
        """The LM head's rows for the spellings of Yes and then of No, and the count of the former."""
        chat, head = self._model.chat, self._model.checkpoint.decoder.weights.head
        yes, no = (
            {chat.encode(space + spelling)[0] for space in ("", " ") for spelling in (word, word.lower())}
            for word in ("Yes", "No")
        )
        if not (yes - no and no - yes):
            raise ValueError("this tokenizer starts Yes and No with the same token; set verdicts=written")
        return head.rows([*sorted(yes - no), *sorted(no - yes)]), len(yes - no)

    async def _reply_state(self, answer: Context, tail: list[int]) -> Tensor:
        states = (await self._model.prefill(answer, tail, hidden_states=True)).hidden_states
        assert states is not None
        return states[-1]

    def _yes_shares(self, states: list[Tensor]) -> list[float]:
        """P(yes) / (P(yes) + P(no)). The softmax's normaliser cancels, so a few rows of the head are enough."""
        import torch

        from latentfuse.methods.shared.lm_head import reproducible

        rows, yes = self._yes_and_no
        self._model.account.compute += Compute(flops=2 * len(states) * rows.numel())
        with reproducible(rows.device):
            shares = self._shares((torch.stack(states)[:, None] * rows).sum(-1), yes).tolist()
        if not all(map(math.isfinite, shares)):
            raise FloatingPointError("the judge's logits are not finite; use bfloat16 instead of float16")
        return shares

    def _shares(self, logits: Tensor, yes: int) -> Tensor:
        return logits.softmax(-1)[:, :yes].sum(-1)

    async def _written(self, answer: Context, tail: list[int]) -> float:
        cap = self._settings.verdict_tokens  # a verdict is no answer, so the question's decoding is not its own
        reply = await self._model.generate(
            answer, tail, max_new_tokens=cap, temperature=0, stop=(), thinking_budget=math.inf
        )
        score = read_verdict(reply.text)
        self.unreadable += score is None
        return score or 0.0  # a verdict that says neither is no pass


class FollowUpJudge(Judge):
    """Asks about an answer in the next turn of its own chat, on its KV. The answers must keep their contexts."""

    def _prompts(self, answers: Sequence[Output]) -> list[tuple[Context, list[int]]]:
        room = max(self._room(self._turns), 1)
        # The template closes the answer's turn itself, whether or not the answer stopped.
        ended = (it.context.cut(min(len(it.context) - (it.finish_reason == "stop"), room)) for it in answers)
        return [(context, turn) for context in ended for turn in self._turns]

    @cached_property
    def _turns(self) -> list[list[int]]:
        chat, request = self._model.chat, REQUESTS[self._settings.verdicts]
        return [chat.follow_up(self._question, f"{text} {request}") + self._closing for text in self._criteria]

    def _shares(self, logits: Tensor, yes: int) -> Tensor:
        """From the margin of Yes over No, in double precision, so that two confident verdicts still rank."""
        return (logits[:, :yes].logsumexp(-1) - logits[:, yes:].logsumexp(-1)).double().sigmoid()


def _finite(value: float) -> float:
    if not (hasattr(value, "__float__") and math.isfinite(value)):
        raise ValueError(f"the judge function must return a finite number, not {value!r}")
    return float(value)
