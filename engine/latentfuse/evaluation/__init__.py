"""Benchmark runs: question files, grading, the run folder, workers and reports."""

from latentfuse.evaluation.data.examples import load_examples
from latentfuse.evaluation.data.layouts import Problem
from latentfuse.evaluation.data.sources import load_questions
from latentfuse.evaluation.grading import Grade, grade
from latentfuse.evaluation.run.latents import load_latents

__all__ = ["Grade", "Problem", "grade", "load_examples", "load_latents", "load_questions"]
