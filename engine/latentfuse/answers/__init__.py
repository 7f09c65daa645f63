"""Final answers: finding one in a response, and deciding whether two are the same. Needs no torch."""

from latentfuse.answers.equivalence import equivalent
from latentfuse.answers.extraction import final_answer
from latentfuse.answers.voting import Vote, vote

__all__ = ["Vote", "equivalent", "final_answer", "vote"]
