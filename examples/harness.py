"""Scores a local lm-evaluation-harness task on a plain model, and then on the same model accelerated.

pip install "lm-eval[hf]"
python examples/harness.py HuggingFaceTB/SmolLM2-135M-Instruct sums.yaml
"""

import sys
from pathlib import Path

import lm_eval
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

from latentfuse import accelerate

name, task_file = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(name).float(), AutoTokenizer.from_pretrained(name)
task = yaml.safe_load(Path(task_file).read_text())


def scores(model):
    harness = HFLM(pretrained=model, tokenizer=tokenizer, batch_size=2)
    found = lm_eval.simple_evaluate(harness, tasks=[dict(task)], task_manager=TaskManager(include_defaults=False))
    return found["results"][task["task"]]


print("plain:      ", scores(model))
print("accelerated:", scores(accelerate(model)))
print(model.acceleration)
