"""A custom reward: low entropy in place of LTPO's confidence. It is differentiable, so every estimator can use it.

python examples/custom_reward.py [MODEL]
latentfuse run --method ltpo-gradient --set reward=examples.custom_reward:low_entropy
"""

import sys

from torch import Tensor

from latentfuse import Engine, Scores
from latentfuse.methods import LTPOGradient, LTPOGroup


def low_entropy(scores: Scores) -> Tensor:
    """A value a candidate, from its [G, n, vocabulary] logits. Higher is better."""
    logprobs = scores.logits.log_softmax(-1)
    return (logprobs.exp() * logprobs).sum(-1).mean(-1)


if __name__ == "__main__":
    engine = Engine(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct")
    for method in (LTPOGroup(steps=4, reward=low_entropy), LTPOGradient(steps=4, reward=low_entropy)):
        [solution] = engine.solve(["What is 15% of 80?"], method, max_new_tokens=64)
        print(solution.text, solution.trace, sep="\n")
