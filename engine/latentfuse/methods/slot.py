"""SLOT: fit one vector on the final hidden states to the prompt, and answer with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.methods.settings import Settings, setting
from latentfuse.question import Question, Solution

if TYPE_CHECKING:
    from latentfuse import Model

WEIGHT_DECAY, EPS = 1e-8, 1e-5


@dataclass(frozen=True)
class SLOT(Settings):
    """Adds one vector, fitted to the prompt's next-token loss, to every final hidden state of the answer."""

    steps: int = setting(5, "AdamW steps", least=0, most=10_000)
    lr: float = setting(0.1, "AdamW's step size", least=0)

    async def solve(self, question: Question, model: Model) -> Solution:
        import torch

        from latentfuse.methods.shared.lm_head import LatentHead, NextTokenLoss, reproducible
        from latentfuse.runtime.taps import Tap

        ids = model.chat.ask(question)
        prompt = await model.prefill(ids, hidden_states=True)
        states, prompt.hidden_states = prompt.hidden_states, None  # or they would be held through the whole answer
        assert states is not None
        loss = NextTokenLoss(LatentHead(model.checkpoint, model.account), states[:-1], ids[1:])

        delta, losses = torch.zeros_like(states[0]), []
        adam = torch.optim.AdamW([delta], self.lr, eps=EPS, weight_decay=WEIGHT_DECAY, foreach=False)
        for _ in range(self.steps):
            value, delta.grad = loss.with_shift(delta)
            losses.append(value)
            with reproducible(model.device):
                adam.step()
        del loss, states

        shift = Tap.add("final", delta)
        output = await model.generate(prompt, max_new_tokens=question.max_new_tokens, taps=shift, final=True)
        return Solution(output, {"losses": losses})
