"""Benchmark runs: question files, grading, the run folder, workers and reports."""

from latentfuse.evaluation.grading import Grade, grade
from latentfuse.evaluation.layouts import Problem
from latentfuse.evaluation.sources import load_questions

__all__ = ["Grade", "Problem", "grade", "load_questions"]
