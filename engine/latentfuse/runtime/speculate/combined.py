"""One tree from two sources: n-grams, which cost nothing, and a model, which is run where it is worth its time."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.speculate.costs import Account, costs_for
from latentfuse.runtime.speculate.draft_model import SCRATCH_SLOTS, DraftModel, Forecast
from latentfuse.runtime.speculate.drafter import Drafter, Generation, Prices, Verified
from latentfuse.runtime.speculate.ngrams import NgramDrafter
from latentfuse.runtime.speculate.tree import Followers, Path, Proposal, best_first

# Fitted to SmolLM2-135M's guesses at SmolLM2-1.7B's answers to the last questions of GSM8K and MATH.
UNSEEN, UNGUESSED, OTHER = 0.8, 0.0005, 0.01
LONG_BACKLOG = 32  # rows; more are an investment in the rest of the answer
PATIENCE = 32  # steps without a pass, after which the model's cost is measured again


def blend(seen: Followers, guessed: Followers) -> Followers:
    """The next token's chances, from the n-grams' and the model's: a token counts for the product of the two."""
    votes = {it: (seen.get(it, 0.0) + UNSEEN) * (guessed.get(it, 0.0) + UNGUESSED) for it in guessed | seen}
    total = OTHER + sum(votes.values())
    return {token: count / total for token, count in votes.items()}


class _Outlook:
    """One generation's chances during one step. They sharpen as the model covers more paths."""

    def __init__(self, ngrams: Callable[[Path], Followers], forecast: Forecast) -> None:
        self._ngrams, self.forecast = ngrams, forecast
        self._seen: dict[Path, Followers] = {}
        self._blended: dict[Path, Followers] = {}

    def seen(self, path: Path) -> Followers:
        if (found := self._seen.get(path)) is None:
            found = self._seen[path] = self._ngrams(path)
        return found

    def chances(self, path: Path) -> Followers:
        if (found := self._blended.get(path)) is None:
            if not (guessed := self.forecast.after(path)):
                return self.seen(path)
            found = self._blended[path] = blend(self.seen(path), guessed)
        return found

    def questions(self, model: DraftModel, depth: int, floor: float, row_price: float) -> tuple[list[Path], float]:
        """The paths that are worth a row of the model, and the tokens that their answers should gain."""
        tree = [(1.0, 0, Path()), *islice(best_first(self.chances, depth, floor), model.most_nodes)]
        asked: dict[Path, None] = {}
        total = 0.0
        for chance, _, path in tree:
            if len(path) < depth and self.forecast.after(path) is None:
                gain = model.worth * chance * (1 - max(self.seen(path).values(), default=0.0)) - floor
                line = (path[:end] for end in range(len(path) + 1))
                new = [it for it in line if it not in asked and self.forecast.after(it) is None]
                if gain > row_price * (self.forecast.rows([*asked, *new]) - self.forecast.rows([*asked])):
                    asked |= dict.fromkeys(new)
                    total += gain
        return list(asked), total


class CombinedDrafter(Drafter):
    """Each pass of the model covers the likeliest nodes so far. N-grams propose the nodes below them, so one pass
    can go many tokens deep. The model has an account of its own: while it rests, the drafts are the n-grams' alone.
    """

    def __init__(self, ngrams: NgramDrafter, model: DraftModel, share: float) -> None:
        """`share` is about what a pass of the model costs on a GPU, in plain steps."""
        self.ngrams, self.model = ngrams, model
        self.alternatives = ngrams.alternatives
        self.costs: Any = costs_for(model.runner.ops, share)
        self._timed = model.runner.ops.invariant_rows is None
        self._outlooks: WeakKeyDictionary[Generation, _Outlook] = WeakKeyDictionary()
        self.forget()

    def forget(self) -> None:
        self.ngrams.forget()
        self._passes = Account(first=2.0)
        self._overall = Account(most=64.0, most_debt=64.0)  # it also pays for the long backlogs, and decides on them
        self._idle = 0  # steps since the last pass

    def follow(self, batch: Batch, step: Step) -> None:
        self.model.follow(batch, step)

    def prepare(self, depths: Mapping[Generation, int], prices: Prices) -> float | None:
        self._outlooks.clear()
        self.most_nodes = self.ngrams.most_nodes
        if self._passes.in_debt:
            return None
        began = time.perf_counter()
        outlooks = {
            generation: _Outlook(self.ngrams.chances(generation, len(generation.token_ids)), forecast)
            for generation, forecast in self.model.forecasts(list(depths)).items()
            if self._affords(forecast.backlog, depths[generation], prices)
        }
        self._outlooks.update(outlooks)
        modelled, invested, room = 0.0, 0.0, SCRATCH_SLOTS
        while wanted := self._worth_a_pass(outlooks, depths, prices, room):
            backlog, started = sum(forecast.backlog for forecast in wanted), time.perf_counter()
            is_long = any(forecast.backlog > LONG_BACKLOG for forecast in wanted)
            rows = sum(forecast.rows(paths) for forecast, paths in wanted.items())
            step = self.model.run(wanted)
            # From the step's launch, which leaves out a capture.
            self.costs.record(step.rows, time.perf_counter() - step.began.host_time)
            cost = time.perf_counter() - started if self._timed else self.costs(backlog + rows)
            modelled, invested, room = modelled + cost, invested + cost * is_long, room - rows
            self.most_nodes, self._idle = self.model.most_nodes, PATIENCE * is_long  # that said little of a short one
        spent = time.perf_counter() - began if self._timed else modelled
        self._overall.pay(-invested / prices.step, allowance=0.0)
        if room < SCRATCH_SLOTS:
            return spent - invested
        self._idle += 1
        self._passes.pay(-spent / prices.step, allowance=0.0)
        return None

    def model_cost(self, rows: int) -> float | None:
        return None if self._passes.in_debt else self.costs(rows) if self.costs else 0.0

    def _affords(self, backlog: int, room: int, prices: Prices) -> bool:
        """A long prompt is not read for the sake of a short answer, nor before the last ones have paid."""
        if backlog <= LONG_BACKLOG:
            return True
        return not self._overall.in_debt and backlog * self._row_cost() < 0.1 * room * prices.token

    def _row_cost(self) -> float:
        return (self.costs(2 * LONG_BACKLOG) - self.costs(1)) / (2 * LONG_BACKLOG) if self.costs else 0.0

    def _worth_a_pass(
        self, outlooks: Mapping[Generation, _Outlook], depths: Mapping[Generation, int], prices: Prices, room: int
    ) -> dict[Forecast, list[Path]]:
        wanted, rows, gain = {}, 0, 0.0
        on_trial = not self.costs or self._idle >= PATIENCE
        row_price, floor = 0.0 if on_trial else self._row_cost() / prices.token, prices.usual_chance
        for generation, outlook in outlooks.items():
            paths, tokens = outlook.questions(self.model, depths[generation], floor, row_price)
            if paths and rows + outlook.forecast.rows(paths) <= room:
                wanted[outlook.forecast], rows, gain = paths, rows + outlook.forecast.rows(paths), gain + tokens
        return wanted if wanted and (on_trial or gain * prices.token > self.costs(rows)) else {}

    def propose(self, generation: Generation, depth: int, least_chance: float) -> Iterator[Proposal]:
        if (outlook := self._outlooks.get(generation)) is None:
            return self.ngrams.propose(generation, depth, least_chance)
        return best_first(outlook.chances, depth, least_chance)

    def settle(self, verified: Mapping[Generation, Verified], prices: Prices | None, cost: float | None) -> None:
        """The model has earned the tokens, and owes the rows, beyond those of the n-grams' own tree."""
        if prices is None or cost is None:
            self._passes.rest()
            self._overall.rest()
            return
        saved = -cost
        for generation, part in verified.items():
            chances, new = self.ngrams.chances(generation, part.known), generation.token_ids[part.known :]
            proposed = best_first(chances, self.ngrams.most_nodes, prices.usual_chance)
            rival = {path for _, _, path in islice(proposed, self.ngrams.most_nodes)}
            tokens = len(new) - 1 - sum(tuple(new[: end + 1]) in rival for end in range(len(new)))
            saved += tokens * prices.token - (len(part.tree) - len(rival)) * prices.row
        self._passes.pay(saved / prices.step)
        self._overall.pay(saved / prices.step)

    def learn(self, running: Sequence[Generation], verified: Mapping[Generation, Verified]) -> None:
        self.ngrams.learn(running, verified)
