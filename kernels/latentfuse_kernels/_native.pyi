OP_BYTES: int

def instruction_sets() -> list[str]:
    """Those that this machine runs, best first."""

def run(isa: int, checks: tuple[str, ...], program: bytes, threads: int, /) -> None:
    """Run packed ops, the first of which check the index tensors that `checks` names."""
