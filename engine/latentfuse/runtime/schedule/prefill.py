"""The request that computes a context."""

from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.schedule.request import Request


class Prefill(Request[None]):
    """Its readings must be of rows that no other request computes: those of a context that is new."""

    phase = "prefill"

    def _forks(self) -> set[int]:
        return super()._forks() | {len(self.context) - 1}  # a generation computes the last row itself

    def launched(self, step: Step | None) -> None:
        super().launched(step)
        if self._is_computed():
            self.finish(None)
