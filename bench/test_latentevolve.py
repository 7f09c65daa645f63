"""LatentEvolve and LatentSeek beside transformers loops, at equal rounds and lengths: no answer ever stops early.

The CPU runs SmolLM2-135M's real weights, in bf16 for the engine and in fp32 for transformers, whose bf16 is far
slower on CPUs without bf16 instructions. A GPU runs random bf16 weights of Qwen3-8B's shape, with speculation off,
since random weights accept every draft. Speculation is also off on the CPU, as text forced past its end repeats.
"""

import gc
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from measure import SMOL, race, random_model, seconds, word_tokenizer
from transformers import AutoModelForCausalLM, GenerationConfig

from latentfuse import Engine, Question
from latentfuse.methods import LatentEvolve, LatentSeek
from latentfuse.methods.latentevolve.states import CRITERIA
from latentfuse.methods.latentevolve.store import Episode, Manifest, Store, write_episodes
from latentfuse.methods.latentseek import CHECKS
from latentfuse.methods.shared.judge import Judge
from latentfuse.runtime.account import Account

LENGTH, VERDICT, LATENTS, ROLLOUTS, WAVE, EPISODES = 128, 64, 15, 8, 25, 100_000
STORY = (
    "A baker makes {} loaves each morning and sells two thirds of them before noon at 3 dollars a loaf. In the "
    "afternoon she halves the price and sells all but four. How much money does she take in five days?"
)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pair(request):
    """The engine, and the transformers model of the loops."""
    if request.param == "cpu":
        model = AutoModelForCausalLM.from_pretrained(SMOL["135M"], dtype=torch.float32).requires_grad_(False)
        engine = Engine(SMOL["135M"], device="cpu", speculate=False, batch_invariant=True)
    else:
        model, tokenizer = random_model("Qwen3-8B"), word_tokenizer()
        engine = Engine(model, tokenizer=tokenizer, speculate=False, batch_invariant=True, kv_tokens=100_000)
    engine.checkpoint = replace(engine.checkpoint, stop_ids=frozenset())
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    model.config.eos_token_id = None
    yield engine, model
    del engine, model
    gc.collect()
    torch.cuda.empty_cache()


def asked(count, length=LENGTH):
    return [Question(STORY.format(30 + 3 * n), max_new_tokens=length) for n in range(count)]


class Loops:
    """The methods' parts as plain transformers calls, on the engine's own prompts."""

    def __init__(self, engine, model, method, criteria):
        async def layout(own):
            return Judge(method, criteria, question, own)._layout

        [question] = asked(1)
        head, gap, tails = engine.run(layout)
        self.model, self.prompt = model, self.tensor(model, engine.chat.ask(question))
        self.head, self.tails = self.tensor(model, head.token_ids()), [self.tensor(model, gap + it) for it in tails]
        self.generate(self.prompt, 2)  # warms up

    @staticmethod
    def tensor(model, ids):
        return torch.tensor([ids], device=model.device)

    def generate(self, inputs, tokens):
        output = self.model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=tokens)
        assert output.shape[1] == inputs.shape[1] + tokens
        return output[:, self.prompt.shape[1] :]

    def reviews(self, answer):
        return [torch.cat([self.head, answer[None], tail], 1) for tail in self.tails]

    @torch.no_grad()
    def latentevolve(self, final):
        """One round: the greedy opening, batched rollouts on a KV cache, the logit judge, and the final answer."""
        model, weight = self.model, self.model.lm_head.weight
        greedy = torch.cat([self.prompt, self.generate(self.prompt, LATENTS)[:, :-1]], 1)
        latents = model.model(greedy).last_hidden_state[0, -LATENTS:]
        openings = torch.multinomial(model.lm_head(latents).float().softmax(-1), ROLLOUTS, replacement=True).T
        answers = self.generate(torch.cat([self.prompt.expand(ROLLOUTS, -1), openings], 1), LENGTH - LATENTS)
        shares = [
            [model(review, logits_to_keep=1, use_cache=False).logits[0, 0, 1:3].softmax(0)[0].item() for review in each]
            for each in map(self.reviews, answers)
        ]
        quality = weight.new_tensor(shares).mean(1)
        latents = latents + ((quality - quality.mean())[:, None, None] * weight[openings]).mean(0)
        if final:
            self.generate(torch.cat([self.prompt, model.lm_head(latents).argmax(-1)[None]], 1), LENGTH - LATENTS)

    @torch.no_grad()
    def uncached_answer(self):
        """As in a step of LatentSeek's authors: all is run again for each token, but the head reads the last row."""
        tokens = torch.cat([self.prompt, self.prompt[:, : LENGTH // 5]], 1)
        for _ in range(LENGTH - LENGTH // 5):
            token = self.model(tokens, use_cache=False, logits_to_keep=1).logits.argmax(-1)
            tokens = torch.cat([tokens, token], 1)
            token.item()

    def written_verdict(self):
        self.generate(self.reviews(self.prompt.new_ones(LENGTH))[0], VERDICT)


def test_latentevolve_question(figures, pair):
    """One of the paper's rounds. If the engine finds a final answer among its rollouts, the loop is spared it too."""
    engine, model = pair
    method = LatentEvolve(latent="state", rounds=1, rollouts=ROLLOUTS, wave=WAVE)
    count = WAVE if engine.device.type == "cuda" else 1

    def measure():
        solutions, loops = [], Loops(engine, model, method, CRITERIA)
        engine.solve(asked(count), method)
        ours = seconds(lambda: solutions.extend(engine.solve(asked(count), method))) / count
        assert all(solution.trace["judge_calls"] == ROLLOUTS for solution in solutions)
        answers = min(solution.trace["distinct_answers"] for solution in solutions)
        loop = seconds(partial(loops.latentevolve, final=answers > ROLLOUTS))
        times = {"engine s a question": ours, "loop s a question": loop, "loop / engine": loop / ours}
        return {"questions at once": count, "answers a question": answers, **times}

    figures(measure)


def test_latentseek_step(figures, pair, monkeypatch):
    """The engine's time is a run's over its answers, the longer first one included. The loop's is one step's.

    One of the loop's four verdicts is timed, and counted four times.
    """
    engine, model = pair
    judged = Judge.quality

    async def always_failing(judge, answers):  # or a passing answer would have no gradient, and need no next step
        return [0.0 for _ in await judged(judge, answers)]

    monkeypatch.setattr(Judge, "quality", always_failing)

    def step(count, verdicts, length=LENGTH):
        judge = {"verdicts": verdicts, "verdict_tokens": min(VERDICT, length), "strictness": None}  # the loop's reviews
        method, solutions = LatentSeek(steps=2, lr=0.5, **judge), []
        time = seconds(lambda: solutions.extend(engine.solve(asked(count, length), method)))
        return time / sum(solution.trace["judge_calls"] for solution in solutions)

    def measure():
        loops = Loops(engine, model, LatentSeek(verdicts="written"), CHECKS)
        loop = seconds(loops.uncached_answer) + len(CHECKS) * seconds(loops.written_verdict)
        found = {"loop s a step": loop}
        for count in (1, WAVE) if engine.device.type == "cuda" else (1,):
            step(count, "written", length=10), step(count, "logits")  # warms up
            written, logits = step(count, "written"), step(count, "logits")
            gains = {
                "from the engine": loop / written,
                "from the logit judge": written / logits,
                "in all": loop / logits,
            }
            found |= {f"{count} at once: s a step": logits} | {
                f"{count} at once: gain {k}": v for k, v in gains.items()
            }
        return found

    figures(measure)


def test_retrieval(figures, pair, tmp_path):
    """From a question's base latents to those it starts from, with no weaver. One wave's file stands for all."""
    engine, _ = pair
    store, hidden = Store(tmp_path), engine.checkpoint.decoder.spec.hidden
    latents = np.random.default_rng(0).standard_normal((WAVE, LATENTS, hidden), np.float32)
    write_episodes(store.episodes_path(0), [Episode(it, it, {"id": "", "length": LATENTS}) for it in latents])
    for first in range(WAVE, EPISODES, WAVE):
        os.link(store.episodes_path(0), store.episodes_path(first))
    store.commit(Manifest(LATENTS, archived=EPISODES))

    def measure():
        learning, base = LatentEvolve(capacity=EPISODES).learning(tmp_path), torch.from_numpy(latents[0])
        opening = seconds(partial(learning.snapshot, engine))
        day, base = learning.snapshot(engine), base.to(engine.device)
        day.memory._keys.normal_()  # equal keys would sort faster
        account = Account(engine.checkpoint.decoder.weights)
        # A new day each time, which has kept none of the neighbours' momenta.
        retrieval = race({"start": lambda: replace(day).start(base, account)}, rounds=9)["start"]
        return {"opening s": opening, "retrieval ms": 1e3 * retrieval, "keys MiB": day.memory._keys.nbytes / 2**20}

    figures(measure)
