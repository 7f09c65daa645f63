"""Benchmark runs: question files, grading, the run folder, workers and reports."""

from latentfuse.evaluation.data.layouts import Problem
from latentfuse.evaluation.data.sources import load_questions
from latentfuse.evaluation.grading import Grade, grade

__all__ = ["Grade", "Problem", "grade", "load_questions"]
