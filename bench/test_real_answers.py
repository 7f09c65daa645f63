"""SmolLM2-1.7B's greedy answers to GSM8K and MATH on a CPU, one at a time, prefill included. Contenders take turns."""

from collections import Counter, defaultdict
from functools import partial

import pytest
from measure import SMOL, questions, seconds

from latentfuse import Engine

COUNT, CAPS = 30, {"int8": 192, None: 96}
TRIAL_CAP = 40  # for the two other questions, on which contenders warm up and llama.cpp's settings are chosen
LLAMA_CPP_DRAFTS = {"no drafts": (0, False), "lookup of 2": (2, False), "135M, 3": (3, True), "135M, 5": (5, True)}


class Race:
    """`run` goes on where it stopped, so a race can be taken in pieces. Drafts start empty, and last across answers."""

    def __init__(self, quantize):
        alone = Engine(SMOL["1.7B"], device="cpu", quantize=quantize, kv_tokens=2048)
        self.engines = {"n-grams": alone, "drafter": Engine(alone.checkpoint, drafter=SMOL["135M"], kv_tokens=2048)}
        pairs = zip(*(questions(name, COUNT // 2 + 1) for name in ("gsm8k", "math")), strict=True)
        prompts = [alone.chat.ask(question) for pair in pairs for question in pair]
        self.left, self.trials, self.stop_ids = prompts[:COUNT], prompts[COUNT:], alone.checkpoint.stop_ids
        self.contenders = {name: partial(self._answer, name) for name in self.engines}
        self.cap, self.totals, self.settings = CAPS[quantize], defaultdict(Counter), {}
        for engine in self.engines.values():
            engine.generate([self.trials[0][-16:]], TRIAL_CAP // 2)
            engine.forget_drafts()

    def _answer(self, name, prompt, cap):
        [output] = self.engines[name].generate([prompt], cap)
        self.totals[name]["steps"] += output.steps
        return output.token_ids

    def add_llama_cpp(self, kind):
        """With the faster attention, and then with the drafts under which it decodes fastest."""
        peer = pytest.importorskip("llama_cpp_peer").LlamaCpp
        model = peer.fastest(lambda it: it.decode_step(self.trials[0]), SMOL["1.7B"], kind=kind, context=1024)
        small, ways, rates = peer(SMOL["135M"], "Q8_0", context=1024), {}, {}
        for name, (drafts, with_model) in LLAMA_CPP_DRAFTS.items():
            ways[name] = partial(model.generate, drafts=drafts, drafter=small if with_model else None)
            tokens = []
            took = seconds(lambda: [tokens.extend(ways[name](it, self.stop_ids, TRIAL_CAP)) for it in self.trials])  # noqa: B023
            rates[name] = round(len(tokens) / took, 1)
        best = max(rates, key=rates.get)
        self.settings[f"{kind}: trials, tokens/s"] = rates
        self.contenders[kind] = lambda prompt, cap: ways[best](prompt, self.stop_ids, cap)

    def run(self, count=COUNT):
        prompts, self.left = self.left[:count], self.left[count:]
        for prompt in prompts:
            answers = {}
            for name, answer in self.contenders.items():
                took = seconds(lambda: answers.update({name: answer(prompt, self.cap)}))  # noqa: B023
                ended = answers[name][-1] in self.stop_ids
                self.totals[name].update(tokens=len(answers[name]), seconds=took, answers=1, finished=int(ended))
            assert answers["drafter"] == answers["n-grams"]

    def figures(self):
        rates = {name: total["tokens"] / total["seconds"] for name, total in self.totals.items()}
        return (
            {f"{name}: tokens/s": rate for name, rate in rates.items()}
            | {f"drafter / {name}": rates["drafter"] / rate for name, rate in rates.items() if name != "drafter"}
            | {name: dict(total) for name, total in self.totals.items()}
            | self.settings
        )


@pytest.mark.parametrize(("quantize", "peers"), [(None, []), ("int8", ["Q8_0", "Q4_0"])], ids=["bf16", "int8"])
def test_real_answers(figures, quantize, peers):
    def measure():
        race = Race(quantize)
        for kind in peers:
            race.add_llama_cpp(kind)
        race.run()
        return race.figures()

    figures(measure)
