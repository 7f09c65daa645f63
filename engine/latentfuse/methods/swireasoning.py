"""SwiReasoning: soft steps while the model grows less sure, and ordinary steps once it grows surer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.methods.settings import Settings, setting
from latentfuse.question import Question, Solution
from latentfuse.runtime.rules import NEVER, Fed, Rule

if TYPE_CHECKING:
    from torch import Tensor

    from latentfuse import Model
    from latentfuse.runtime.execute.feedback import Moment

CONCLUDE = "\n\nSo the final answer is"


@dataclass(frozen=True)
class SwiReasoning(Settings):
    """Feeds back a mix of embeddings while entropy is high, and switches to ordinary tokens when it falls."""

    window: int = setting(512, "the fewest ordinary steps before it turns soft again", least=1)
    alpha: float = setting(1.0, "the mix's initial weight at a switch to soft steps", least=0, most=1)
    beta: float = setting(0.7, "the mix's initial weight at a switch to ordinary steps", least=0, most=1)
    switches: int | None = setting(None, "after this many switches, the model is pressed to conclude", least=1)
    answer_tokens: int = setting(32, "tokens left for the final answer once it is forced", least=1)

    async def solve(self, question: Question, model: Model) -> Solution:
        chat, cap = model.chat, question.max_new_tokens
        think, end = chat.thought_tokens
        close = () if end is None else (end,)
        rule = Switching(self, cap, close, (*close, *chat.encode(CONCLUDE)), think, end)
        output = await model.generate(chat.ask(question), max_new_tokens=cap, feedback=rule, final=True)
        model.account.head(len(output.soft_steps))  # each mix is a product with all the embeddings
        return Solution(output, {"soft_steps": len(output.soft_steps), "soft_at": list(output.soft_steps)})


@dataclass(frozen=True)
class Switching(Rule):
    settings: SwiReasoning
    steps: int
    close: tuple[int, ...]  # forced after a switch to ordinary, from C to 2C of them
    conclude: tuple[int, ...]  # and after that
    think: int | None
    until: int | None  # </think>
    state_size = 4

    def next(self, now: Moment) -> Fed:
        it, step, entropy = self.settings, now.step, now.entropy()
        was_ordinary, reference, switched_at, switches = now.state
        ordinary, reference = was_ordinary > 0, reference.where(step > 0, entropy)

        forced = self._forced(ordinary, step - switched_at, switches)
        token = now.token.where(forced < 0, forced)
        has_ended = (forced < 0) & (token == (-1 if self.until is None else self.until))
        may_switch = (forced < 0) & ~has_ended
        to_ordinary = may_switch & ~ordinary & (entropy < reference)
        to_soft = may_switch & ordinary & (entropy > reference) & (step - switched_at >= it.window)
        switched = to_ordinary | to_soft
        ordinary, switches = ordinary ^ switched, switches + to_ordinary
        reference, switched_at = entropy.where(switched, reference), step.where(switched, switched_at)

        vector, soft = now.mix(), ~ordinary & ~has_ended
        if self.think is not None and self.until is not None:
            for at, start, marker in ((to_soft, it.alpha, self.think), (to_ordinary, it.beta, self.until)):
                share = (start + (1 - start) / self.steps * step).where(at, 1.0)[:, None]
                vector = share * vector + (1 - share) * now.embed(marker)
            soft = soft | to_ordinary

        # Nothing can change before the window has passed, unless a token is still to be forced.
        concluded = switches > 2 * (it.switches or NEVER)
        rests = ordinary & (self._forced(ordinary, step + 1 - switched_at, switches) < 0)
        wake = (switched_at + it.window).masked_fill(concluded, NEVER).where(rests, 0.0).masked_fill(has_ended, NEVER)
        cap = (switched_at + 1 + len(self.conclude) + it.answer_tokens).where(concluded, NEVER)
        return Fed(vector, soft, (ordinary, reference, switched_at, switches), wake, token, cap)

    def _forced(self, ordinary: Tensor, age: Tensor, switches: Tensor) -> Tensor:
        """The token that is due `age` steps after a switch to ordinary, or -1."""
        token, limit = age.new_full(age.shape, -1).long(), self.settings.switches
        if limit is not None:
            for tokens, due in ((self.close, switches >= limit), (self.conclude, switches > 2 * limit)):
                for place, forced in enumerate(tokens, 1):
                    token = token.masked_fill(ordinary & due & (age == place), forced)
        return token
