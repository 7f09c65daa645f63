"""The one console for progress and notices, so that a night's bar nests inside a run's."""

from rich.console import Console

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
