"""The equations of LatentEvolve's paper against naive versions, and whether they learn."""

import random
import statistics
from dataclasses import replace
from functools import partial

import naive_judging as naive
import numpy as np
import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from latentfuse import Question
from latentfuse.methods import CoT, LatentEvolve, PaperLatentEvolve
from latentfuse.methods.latentevolve import night
from latentfuse.methods.latentevolve.day import advantages
from latentfuse.methods.latentevolve.memory import Memory
from latentfuse.methods.latentevolve.states import has_risen
from latentfuse.methods.latentevolve.store import Episode, Manifest, Store, summary, write_episodes
from latentfuse.methods.latentevolve.weaver import Weaver
from latentfuse.methods.shared.lm_head import LatentHead
from latentfuse_kernels import philox

with_states = partial(LatentEvolve, latent="state", rounds=10, rollouts=8)


def questions(count, first=0, cap=8):
    return [
        Question(f"{n * 7919} + {n}?", id=str(n), instruction="", max_new_tokens=cap)
        for n in range(first, first + count)
    ]


def scrambled(question, answer):
    return sum(map(ord, answer)) % 11 / 10


def letters(question, answer):
    """Prefers answers that open with lower-case letters."""
    return sum("a" <= character <= "z" for character in answer[:4]) / 4


def stored(learning):
    memory = learning.snapshot(naive.shared_engine()).memory
    return [memory.episode(number) for number in memory.episodes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["raw", "leave-one-out", "normalised"])
def test_the_closed_form_is_autograd_s_gradient(kind, dtype, monkeypatch):
    monkeypatch.setattr("latentfuse_kernels.reference.WIDENED", 100 * 64)
    head = LatentHead(tiny.engine(dtype=dtype).checkpoint)
    latents = (10 * tiny.vectors(5, 64)).to(dtype).float().to(tiny.DEVICE).requires_grad_()
    logits = head.logits(latents.detach())
    tokens = head.sample(logits, range(40))  # enough for some to be equal
    weights = advantages(np.random.default_rng(0).random(40).tolist(), kind)
    logprobs = (latents @ head.weight.data.float().T).log_softmax(-1)[range(5), tokens.long()]
    (torch.tensor(weights, device=tiny.DEVICE) * logprobs.sum(1)).mean().backward()
    gradient = head.gradient(tokens, weights, logits if kind == "raw" else None)
    assert tiny.error(gradient, latents.grad) < (1e-5 if dtype == torch.float32 else 2**-7)


def test_advantages():
    assert advantages([1.0, 0.0, 0.5], "raw") == [1.0, 0.0, 0.5]
    assert advantages([1.0, 0.0, 0.2], "leave-one-out") == pytest.approx([1 - 0.1, 0 - 0.6, 0.2 - 0.5])
    assert advantages([0.75, 0.25], "normalised") == [1, -1]
    assert advantages([0.1] * 7, "normalised") == [0] * 7


def test_a_rise_is_measured_in_standard_errors():
    first, last = np.array([0.1, 0.4, 0.2, 0.3]), np.array([0.6, 0.3, 0.9, 0.5])
    t = (last.mean() - first.mean()) / np.sqrt(first.var(ddof=1) / 4 + last.var(ddof=1) / 4)
    for scale in (1, 1e-3):
        rounds = (0.8 + scale * first).tolist(), (0.8 + scale * last).tolist()
        assert has_risen(*rounds, t - 1e-3) and not has_risen(*rounds, t + 1e-3)
    assert not has_risen([0.1] * 7, [0.1] * 7, 0) and has_risen([1], [0], None)


def test_a_judge_s_noise_leaves_the_greedy_answers_alone():
    engine, asked = naive.shared_engine(), questions(20, cap=4)
    greedy = engine.solve(asked, CoT())

    def changed(**settings):
        method = with_states(latents=4, judge=lambda *texts: random.Random(str(texts)).gauss(0.8, 0.005), **settings)
        solutions = engine.solve(asked, method)
        return sum(ours.token_ids != theirs.token_ids for ours, theirs in zip(solutions, greedy, strict=True))

    assert changed() <= 2 and changed(significance=None) >= 18


def test_openings_are_drawn_from_the_softmax_position_by_position():
    head = LatentHead(naive.shared_engine().checkpoint)
    logits = torch.full((2, tiny.VOCABULARY), -30.0, device=tiny.DEVICE)
    logits[:, :2] = torch.tensor([0.7, 0.3]).log()
    tokens = head.sample(logits, range(2000))
    shares = (2 * tokens[:, 0] + tokens[:, 1]).bincount() / 2000
    assert shares.tolist() == pytest.approx([0.49, 0.21, 0.21, 0.09], abs=0.035)


def naive_day(question, settings, episodes, weave):
    """Steps 1 to 6 on transformers, with autograd. `episodes` are (base, refined) pairs."""
    base = naive.states(question, naive.answer(question, [])[: settings.latents])
    latents, nearest = naive.start(base, episodes, weave, settings.neighbours)
    means = []
    for round in range(settings.rounds):
        latents = latents.detach().requires_grad_()
        logprobs = (latents @ naive.HEAD.T).log_softmax(-1)
        objective, quality = 0, []
        for sample in range(settings.rollouts):
            key = question.key("opening", round, sample)
            opening = [int((row + philox.gumbel(key, len(row), at)).argmax()) for at, row in enumerate(logprobs)]
            quality.append(settings.judge("", naive.text(naive.answer(question, opening))))
            objective += quality[-1] * logprobs[range(len(opening)), opening].sum() / settings.rollouts
        latents = latents + 0.3 * torch.autograd.grad(objective, latents)[0]
        means.append(statistics.mean(quality))
    answer = naive.answer(question, (latents @ naive.HEAD.T).argmax(-1).tolist())
    return base, latents.detach(), answer, means, nearest


def test_days_around_a_night_equal_the_naive_loop(tmp_path, tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(night, "_mean_error", lambda *_: 1.0)  # the weaver moves far, and is kept
    shape = {"latents": 4, "rounds": 2, "rollouts": 3, "neighbours": 3, "period": 5, "night_epochs": 8}
    settings = PaperLatentEvolve(**shape, judge=scrambled, threshold=0, weaver=tiny_checkpoint)
    learning, asked = settings.learning(tmp_path), questions(7, cap=6)
    solutions = naive.shared_engine().solve(asked, learning)
    weaver = Weaver.load(tmp_path / "weaver-00000005").requires_grad_(False)
    episodes = []
    for index, (question, solution, episode) in enumerate(zip(asked, solutions, stored(learning), strict=True)):
        weave = (lambda base: weaver(base[None])[0]) if index >= 5 else (lambda base: base)
        base, refined, answer, means, nearest = naive_day(question, settings, episodes, weave)
        episodes.append((base, refined))
        assert solution.token_ids == answer
        assert solution.trace["rewards"] == pytest.approx(means)
        assert [it["episode"] for it in solution.trace["neighbours"]] == nearest.indices.tolist()
        assert [it["cosine"] for it in solution.trace["neighbours"]] == pytest.approx(nearest.values.tolist(), abs=1e-5)
        assert tiny.error(torch.from_numpy(episode.base), base) < 1e-5
        assert tiny.error(torch.from_numpy(episode.refined - episode.base), refined - base) < 1e-3
    assert tiny.error(weave(base), base) > 1e-3


def test_no_rounds_and_no_memory_is_the_greedy_answer():
    engine, asked = naive.shared_engine(), questions(3, cap=20) + questions(1, cap=3)
    for solution, greedy in zip(engine.solve(asked, with_states(rounds=0)), engine.solve(asked, CoT()), strict=True):
        assert solution.output.text == greedy.text and solution.token_ids == greedy.token_ids
        assert (solution.trace["discarded_tokens"], solution.trace["archived"]) == (0, False)


def test_a_stop_token_ends_an_opening_and_masks_the_rest(tmp_path, tiny_checkpoint):
    [question] = questions(1)
    stop = naive.answer(question, [])[2]
    engine = tiny.engine(tiny.model(eos_token_id=[2, stop]))
    settings = with_states(latents=6, rounds=1, lr=0.1, threshold=0, judge=scrambled, wave=6)
    learning = settings.learning(tmp_path)
    solutions = engine.solve([question, *questions(11, 1)], learning)
    assert (solutions[0].finish_reason, solutions[0].token_ids[2:]) == ("stop", [stop])
    assert all(stop not in solution.token_ids[:-1] for solution in solutions)
    episodes = stored(learning)
    assert len({episode.note["length"] for episode in episodes}) > 1
    for episode in episodes:
        assert episode.refined.any(1).tolist() == [row < episode.note["length"] for row in range(6)]
    weaver, short = Weaver.pretrained(tiny_checkpoint, 64, torch.Generator()), episodes[0]
    weaver.maps["output"].data.normal_()
    expected = (weaver(torch.from_numpy(short.base[None, :3]))[0] - torch.from_numpy(short.refined[:3])).square().sum()
    assert night.squared_error(weaver, [short], torch.device("cpu")).item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("means", "rounds", "archived"),
    [
        ([0.5] * 9, 4, True),
        ([0.6, 0.3, 0.4, 0.7, 0.1, 0.2, 0.4, 0.9], 7, False),
        ([n / 10 for n in range(12)], 10, True),
    ],
)
def test_early_stopping_and_the_threshold(means, rounds, archived):
    scores = iter(np.repeat(means, 2))
    method = with_states(rollouts=2, significance=None, judge=lambda *_: next(scores))
    [solution] = naive.shared_engine().solve(questions(1), method)
    assert (solution.trace["rewards"], solution.trace["archived"]) == (means[:rounds], archived)
    assert (solution.trace["start_reward"], solution.trace["kept_reward"]) == (means[0], means[rounds - 1])


def test_undone_rounds_are_archived_as_they_started(tmp_path):
    scores = iter(np.repeat([0.6, 0.3, 0.4, 0.2], 2) + np.tile([0.1, -0.1], 4))
    learning = with_states(rollouts=2, judge=lambda *_: next(scores)).learning(tmp_path)
    [solution] = naive.shared_engine().solve(questions(1), learning)
    [episode] = stored(learning)
    assert solution.trace["undone"] and episode.note["quality"] == pytest.approx(0.6)
    assert solution.trace["start_reward"] == solution.trace["kept_reward"] == pytest.approx(0.6)
    assert np.array_equal(episode.refined, episode.base)


def test_no_opening_is_decoded_or_judged_twice():
    judged = []
    method = with_states(latents=1, lr=60, patience=0, judge=lambda _, answer: judged.append(0) or scrambled(_, answer))
    [solution] = naive.shared_engine().solve(questions(1), method)
    trace = solution.trace
    assert trace["rollouts"] == 80 > 2 * len(judged)
    assert len(judged) == trace["judge_calls"] == trace["distinct_answers"]
    assert solution.generated_tokens <= 1 + 7 * len(judged)
    assert trace["discarded_tokens"] == solution.generated_tokens - (len(solution.token_ids) - 1)


@pytest.mark.parametrize("capacities", [[50] * 6, [10] * 6, [3] * 6, [5, 5, 5, 40, 40, 8]])
def test_retrieval_is_a_naive_search_of_the_newest(tmp_path, capacities):
    store, keys, manifest, memories = Store(tmp_path), tiny.vectors(30, 8), Manifest(1), {}
    keys[13] = keys[11]
    for first, capacity in zip(range(0, 30, 5), capacities, strict=True):
        episodes = [Episode(key.numpy()[None], key.numpy()[None], {"n": n}) for n, key in enumerate(keys)]
        write_episodes(store.episodes_path(first), episodes[first : first + 5])
        manifest = replace(manifest, archived=first + 5, oldest=max(manifest.oldest, first + 5 - capacity))
        memory = memories.setdefault(capacity, Memory(store, capacity, 8, torch.device(tiny.DEVICE)))
        memory.catch_up(manifest)
        cosines = {n: float(torch.cosine_similarity(keys[n], keys[11], 0)) for n in range(manifest.oldest, first + 5)}
        expected = sorted(cosines, key=lambda n: (-round(cosines[n], 5), -n))[:7]
        found = memory.nearest(3 * keys[11].to(tiny.DEVICE), 7)
        assert list(found) == expected == [memory.episode(n).note["n"] for n in found]
        assert list(found.values()) == pytest.approx([cosines[n] for n in expected], abs=1e-6)


@pytest.mark.parametrize(
    "config",
    [
        tiny.config("gemma3_text"),
        AutoConfig.for_model("gpt2", n_embd=32, n_layer=1, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0),
    ],
    ids=lambda config: config.model_type,
)
def test_any_causal_lm_starts_as_the_identity_and_survives_saving(tmp_path, config):
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "lm")
    weaver, base = Weaver.pretrained(str(tmp_path / "lm"), 24, torch.Generator()), tiny.vectors(2, 5, 24)
    assert torch.equal(weaver(base), base)
    weaver.maps["output"].data.normal_()
    weaver.save(tmp_path / "saved")
    assert torch.equal(Weaver.load(tmp_path / "saved")(base), weaver(base))
    assert not torch.equal(weaver(base), base)


def test_a_worse_weaver_is_dropped_and_a_night_needs_episodes(tmp_path, tiny_checkpoint, monkeypatch):
    settings = with_states(latents=3, rounds=1, judge=letters, threshold=0, period=3, weaver=tiny_checkpoint)
    monkeypatch.setattr(night, "OUTPUT_STEP", 1e4)
    naive.shared_engine().solve(questions(6), settings.learning(tmp_path))
    found = summary(tmp_path)
    assert found["nights"][0] == {"questions": 3, "trained_on": 3, "held_out": 0, "kept": False}
    assert found["nights"][1]["loss_after"] > found["nights"][1]["loss_before"]
    assert found["weaver"] is None and not list(tmp_path.glob("weaver*"))


def test_it_learns_and_stays_bounded_over_ten_cycles(tmp_path, tiny_checkpoint):
    engine = naive.shared_engine()
    settings = with_states(latents=4, judge=letters, lr=12, threshold=0.3, period=8, wave=4, weaver=tiny_checkpoint)
    learning = settings.learning(tmp_path / "full")
    solutions = engine.solve(questions(80, cap=4), learning)
    engine.solve(questions(24, cap=4), replace(settings, night=False).learning(tmp_path / "days"))

    def starting_reward(**changes):
        unseen = engine.solve(questions(12, 500, cap=4), replace(settings, rounds=1, night=False, wave=12, **changes))
        return statistics.mean(solution.trace["rewards"][0] for solution in unseen)

    untaught = starting_reward()
    assert statistics.mean(solution.trace["rewards"][-1] for solution in solutions[:4]) > untaught + 0.2
    assert starting_reward(memory=tmp_path / "days", frozen=True) > untaught + 0.3
    assert starting_reward(memory=tmp_path / "full", frozen=True, day=False) > untaught + 0.3

    # Adding the weaver's shift a second time, as a momentum from the base would, takes this ratio past 3.
    assert len(summary(tmp_path / "full")["nights"]) == 10
    shifts = [np.linalg.norm(episode.refined - episode.base) for episode in stored(learning)]
    assert max(shifts[-8:]) < 1.5 * max(shifts[:24])
