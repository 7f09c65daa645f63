"""How the user is told things. There is one console, so that a night's bar nests inside a run's."""

from rich.console import Console

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def plural(count: int, noun: str) -> str:
    """The count with its noun, as in "1 question" and "1,200 questions"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
