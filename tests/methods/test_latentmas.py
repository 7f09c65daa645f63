"""LatentMAS against a naive transformers loop."""

import naive_latents
import pytest
import tiny
import torch

from latentfuse import Question
from latentfuse.methods import LatentMAS
from latentfuse.methods.latentmas import AGENTS, SOLVER

QUESTIONS = [Question(text, instruction="Answer.", max_new_tokens=8) for text in ("Why?", "What is 6 times 7?")]


def prompts(question):
    texts = [*(f"{role}\n\n{question.text}" for role in AGENTS), f"{SOLVER}\n\n{question.text}\n\nAnswer."]
    starts = ["<s>", *["<|end|>\n"] * 3]
    turns = (
        f"{start}<|turn|>user\n{text}<|end|>\n<|turn|>assistant\n" for start, text in zip(starts, texts, strict=True)
    )
    return [tiny.tokenizer().encode(turn, add_special_tokens=False) for turn in turns]


@pytest.mark.parametrize(
    ("family", "steps", "realign"),
    [("llama", 0, False), ("llama", 4, False), ("llama", 4, True), ("gemma3_text", 3, True), ("granite", 3, True)],
)
def test_it_is_the_naive_loop(family, steps, realign):
    model, questions = tiny.model(family), [Question(**vars(it) | {"keep_latents": True}) for it in QUESTIONS]
    inputs, outputs = naive_latents.Stepper(model).all_embeddings(), model.lm_head.weight
    ridge = torch.linalg.inv(outputs.T @ outputs + 1e-5 * torch.eye(64)) @ outputs.T @ inputs if realign else None
    solutions = tiny.engine(tiny.model(family)).solve(questions, LatentMAS(steps, realign))
    for question, solution in zip(QUESTIONS, solutions, strict=True):
        tokens, latents = naive_latents.latentmas(
            model, prompts(question), 8, (2,), steps, inputs.norm(dim=1).mean(), ridge
        )
        assert solution.token_ids == tokens and solution.generated_tokens == len(tokens)
        assert len(solution.latents.get("inputs", ())) == solution.trace["latent_steps"] == 3 * steps
        assert not steps or tiny.error(solution.latents["inputs"], torch.stack(latents)) < 1e-4
