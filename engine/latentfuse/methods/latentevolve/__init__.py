"""LatentEvolve: refine an answer's opening by day, from a memory of earlier questions; distil that memory by night."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from latentfuse.methods.latentevolve.store import MOST_EPISODES, Manifest, Store, find_memory
from latentfuse.methods.settings import setting
from latentfuse.methods.shared.judge import Judged
from latentfuse.methods.shared.learning import Learning, Outcomes
from latentfuse.question import Question

if TYPE_CHECKING:
    from latentfuse import Engine
    from latentfuse.runtime.tasks.jobs import Method

MOST_DRAWS = 16_384  # tokens in a round's openings


@dataclass(frozen=True)
class LatentEvolve(Judged):
    """Steers an answer's opening until its rollouts agree, and learns from earlier questions where to start.

    `engine.solve(questions, method)` forgets what it learns. Solve with `method.learning(folder)` to keep it.
    """

    latent: str = setting(
        "shift",
        "shift an opening's states as it is sampled, or let each state pick a token as the paper does",
        choices=("shift", "state"),
        added=True,
        former="state",
    )
    latents: int = setting(15, "tokens of the opening, L", least=1, most=1024)
    opening_temperature: float = setting(1.0, "the temperature of shifted openings", least=0.01, added=True)
    rounds: int = setting(4, "the most rounds of refinement, K", least=0, most=1000, former=10)
    rollouts: int = setting(2, "openings sampled in a round, M", least=1, most=1024, former=8)
    lead: int = setting(2, "stop once an answer is this many votes ahead; 0 never stops", least=0, added=True)
    majority: float = setting(0.6, "archive an episode if this share of rollouts agree", least=0, most=1, added=True)
    patience: int = setting(3, "with a judge, stop after this many rounds with no new best mean Q; 0 never", least=0)
    advantage: str = setting("normalised", "a rollout's weight, from Q", choices=("raw", "leave-one-out", "normalised"))
    lr: float = setting(4.0, "step size", least=0)
    lr_unit: str = setting("logits", "a step in logits carries across models", choices=("logits", "absolute"))
    significance: float | None = setting(
        2.0, "with latent=state, undo the rounds unless mean Q rose by this many standard errors", least=0
    )
    threshold: float = setting(0.5, "with a judge, archive an episode if its last mean Q reaches this", above=-math.inf)

    day: bool = setting(True, "start from the momenta of the nearest episodes")
    neighbours: int = setting(7, "episodes retrieved, k", least=1, most=1024)
    wave: int = setting(50, "questions that read one snapshot of the memory; 1 is the paper's", least=1, former=25)
    capacity: int = setting(20_000, "episodes kept; the oldest give way", least=1, most=MOST_EPISODES)
    memory: str | None = setting(None, "an earlier run's memory to start from, which stays as it is")
    frozen: bool = setting(False, "use that memory, and learn nothing")

    night: bool = setting(True, "train the weaver")
    period: int = setting(200, "questions from one night to the next, T", least=1)
    weaver: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "the causal LM that a memory's weaver starts as")
    night_epochs: int = setting(4, "passes over a night's episodes", least=1, most=1000)
    night_episodes: int = setting(1024, "episodes that a night trains on, drawn from all", least=1, most=65_536)
    night_lr: float = setting(1e-4, "the learning rate of the weaver's LM; 0 trains its two maps alone", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if self.rollouts < 2 and self.advantage != "raw":
            raise ValueError(f"{name}'s advantage={self.advantage} compares rollouts; give 2 or more, or advantage=raw")
        if self.rollouts * self.latents > MOST_DRAWS:
            raise self._refusal("rollouts", f"at most {MOST_DRAWS // self.latents:,} with latents={self.latents}")
        if self.frozen and self.memory is None:
            raise ValueError(f"{name}'s frozen=true needs a memory to use; give memory=FOLDER")
        # Paths become absolute, as a worker's working directory is not the caller's.
        if (folder := Path(self.weaver).expanduser()).is_dir():
            object.__setattr__(self, "weaver", str(folder.resolve()))
        if self.memory is not None:
            source = find_memory(self.memory)
            Store(source).require_latents(self.latents)
            object.__setattr__(self, "memory", str(source))

    @property
    def by_agreement(self) -> bool:
        """Whether Q is the agreement among the rollouts. Your own `judge` or `criteria` replace that reward."""
        return self.latent == "shift" and self.judge is None and self.criteria is None

    def reads_weaver(self, total: int) -> bool:
        """Whether a new memory loads `weaver` within `total` questions: at a night, unless it brought its own."""
        start = Store(Path(self.memory)).manifest() if self.memory else Manifest(self.latents)
        learns = self.night and not self.frozen
        return learns and not start.weaver and start.questions % self.period + total >= self.period

    def learning(self, folder: str | os.PathLike[str]) -> Learning:
        """The memory in `folder`, which is created if need be, and which solving with the result adds to."""
        from latentfuse.methods.latentevolve.evolution import Evolution

        return Evolution(self, Path(folder).expanduser().absolute())

    def in_waves(
        self, engine: Engine, questions: Sequence[Question], stream: Callable[[range, Method], Outcomes]
    ) -> Outcomes:
        with TemporaryDirectory(prefix="latentfuse-") as folder:
            yield from self.learning(folder).in_waves(engine, questions, stream)


def _preset(name: str, default: Any) -> Any:
    """A preset has always had its value, whatever the default has been."""
    metadata = LatentEvolve.__dataclass_fields__[name].metadata
    return field(default=default, metadata={**metadata, "former": default} if "former" in metadata else metadata)


@dataclass(frozen=True)
class PaperLatentEvolve(LatentEvolve):
    """LatentEvolve as in its paper, where each latent picks one token and the model's judgement is the reward."""

    latent: str = _preset("latent", "state")
    rounds: int = _preset("rounds", 10)
    rollouts: int = _preset("rollouts", 8)
    advantage: str = _preset("advantage", "raw")
    lr: float = setting(0.3, "step size, which the paper states in absolute terms", least=0)
    lr_unit: str = _preset("lr_unit", "absolute")
    significance: float | None = _preset("significance", None)
    wave: int = _preset("wave", 1)
    weaver: str = _preset("weaver", "Qwen/Qwen2.5-1.5B")
