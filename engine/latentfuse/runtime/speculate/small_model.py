"""A small language model as a source of drafts. It runs on the engine's own runner and kernels."""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.speculate.draft_model import Forecast, read_guesses
from latentfuse.runtime.speculate.drafter import Generation
from latentfuse.runtime.speculate.tree import Followers, Path
from latentfuse_kernels.arguments import Ints

FEW_ROWS = 32  # in a pass of up to this many, every row gets logits, so that there are few shapes to capture


class _Forecast:
    def __init__(self, tokens: Ints, table: Ints, last: int, backlog: int) -> None:
        """`tokens` come before `last`, and have their KV in the slots of `table`."""
        self.tokens, self.table, self.last, self.backlog = tokens, table, last, backlog
        self.guesses: dict[Path, Followers] = {}
        self.slots: dict[Path, list[int]] = {}  # those of the rows from the last token down to a node

    def after(self, path: Path) -> Followers | None:
        return self.guesses.get(path)

    def rows(self, paths: Sequence[Path]) -> int:
        return len(paths)


class SmallModel:
    """It reads a sequence's tokens alone: a vector is in the engine's model's own space, and is skipped.

    It computes a position only when a draft needs it, so prompts that are only scored cost it nothing.
    """

    most_nodes = 23
    worth = 1.0

    def __init__(self, runner: Runner, vocabulary: int) -> None:
        """`vocabulary` is the size of the engine's model's."""
        spec = runner.decoder.spec
        self.runner, self._vocabulary = runner, min(vocabulary, spec.vocabulary)
        self._longest = (spec.short_length or spec.context_length) - self.most_nodes - 1
        self._computed = np.zeros(runner.kv.shape[3], bool)  # by slot: its own KV there is that of the engine's row
        self._prompts: WeakKeyDictionary[Generation, Ints] = WeakKeyDictionary()  # their tokens, and -1 for a vector
        self._scratch = 0  # the next free slot of the scratch, counted back from the pool's end

    def follow(self, batch: Batch, step: Step) -> None:
        self._computed[batch.slots] = False

    def forecasts(self, generations: Sequence[Generation]) -> dict[Generation, Forecast]:
        self._scratch = 0
        found: dict[Generation, Forecast] = {}
        for generation in generations:
            if (prompt := self._prompts.get(generation)) is None:
                prompt = self._prompts[generation] = np.array(generation.prompt.tokens_by_position(), np.int32)
            slots, (*written, last) = generation.slots, generation.token_ids
            inputs = np.full(len(slots), -1, np.int32)
            inputs[: len(prompt)], inputs[len(slots) - len(written) :] = prompt, written
            known = inputs >= 0
            if len(table := slots[known]) < self._longest:
                found[generation] = _Forecast(inputs[known], table, last, len(table) - int(self._computed[table].sum()))
        return found

    def run(self, wanted: Mapping[_Forecast, Sequence[Path]]) -> Step:
        batch, asked = self._batch(), []
        for forecast in wanted:
            if forecast.backlog:
                batch = self._catch_up(forecast, batch)
        for forecast, paths in wanted.items():
            for path in paths:
                self._scratch += 1
                above = forecast.slots[path[:-1]] if path else []
                slots = forecast.slots[path] = [*above, self.runner.kv.shape[3] - self._scratch]
                asked.append((forecast, path, len(batch)))
                batch.add(
                    self._ids([path[-1] if path else forecast.last]),
                    np.append(forecast.table, np.array(slots, np.int32)),
                )
        batch.outputs = list(range(0 if len(batch) <= FEW_ROWS else len(batch) - len(asked), len(batch)))
        step = self.runner.run(batch)
        guesses = read_guesses(step, self._vocabulary)
        for forecast, path, row in asked:
            forecast.guesses[path] = guesses[row - len(batch)]
        return step

    def _ids(self, tokens: list[int]) -> list[int]:
        """Token 0 stands in for one that only the engine's model has."""
        return [token if token < self._vocabulary else 0 for token in tokens]

    def _batch(self) -> Batch:
        return Batch(self.runner.ops.step_rows, 0)

    def _catch_up(self, forecast: _Forecast, batch: Batch) -> Batch:
        """Add the rows that lack KV, running each batch that fills up. Returns the one that is left."""
        table, forecast.backlog = forecast.table, 0
        missing = np.flatnonzero(~self._computed[table])  # another generation may just have added some
        for run in np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1):
            while len(run):
                if not batch.room:
                    self.runner.run(batch)
                    batch = self._batch()
                rows, run = run[: batch.room], run[batch.room :]
                batch.add(self._ids(forecast.tokens[rows].tolist()), table[: rows[-1] + 1])
        self._computed[table] = True
        return batch
