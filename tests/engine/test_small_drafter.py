"""A small model as the drafter: its guesses are transformers', and the output is that of no drafts."""

import pytest
import tiny
import torch

from latentfuse import Engine
from latentfuse.model.pretrained import Pretrained
from latentfuse.runtime.speculate.costs import StepCosts

PROMPTS = [tiny.ids(9), tiny.vectors(5, 64), tiny.ids(70, seed=3)]


def saved(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


def sharpened(model):
    """Random weights spread their chances thin. This is as sure of its tokens as a trained model."""
    model.lm_head.weight *= 4
    return model


@pytest.fixture(scope="module")
def model():
    return sharpened(tiny.model())


@pytest.fixture(scope="module")
def twin(model, tmp_path_factory):
    """The model itself, which guesses well."""
    return saved(model, tmp_path_factory.mktemp("twin"))


@pytest.mark.parametrize("decoding", [{}, {"temperature": 0.7, "top_p": 0.9}], ids=["greedy", "sampled"])
def test_output_is_unchanged_and_takes_fewer_steps(model, twin, decoding):
    def outputs(**options):
        engine = tiny.engine(model, **options)
        engine = tiny.draft_freely(engine) if engine.scheduler.speculator else engine
        found = engine.generate(PROMPTS, 40, stop_ids=[], **decoding)
        assert engine.kv_tokens_used == 0
        return found

    drafted, ngrams, plain = outputs(drafter=twin), outputs(), outputs(speculate=False)
    assert [it.token_ids for it in drafted] == [it.token_ids for it in plain]
    assert 2 * drafted[0].steps < ngrams[0].steps and 2 * drafted[2].steps < ngrams[2].steps


def test_its_guesses_follow_forks_cuts_vectors_and_preemption(model, tmp_path, monkeypatch):
    monkeypatch.setattr("latentfuse.runtime.schedule.generate.GROWTH", 0)  # so that answers are preempted
    small = tiny.model("gemma3_text", seed=5, vocab_size=264)  # of another family, and padded less
    engine = tiny.draft_freely(tiny.engine(model, drafter=saved(small, tmp_path), kv_tokens=128))
    drafter, scheduler, checked, preempted = engine.scheduler.speculator.drafter, engine.scheduler, [], []
    prepare, preempt = drafter.prepare, scheduler._preempt
    scheduler._preempt = lambda: preempted.append(preempt())

    def prepare_and_check(depths, prices):
        drafter.forget()  # or it would rest, as its guesses are wrong
        cost = prepare(depths, prices)
        for generation, outlook in drafter._outlooks.items():
            for path, guessed in list(outlook.forecast.guesses.items())[-1:]:
                text = [it * (it < 264) for it in [*generation.prompt.token_ids(), *generation.token_ids, *path]]
                expected = tiny.forward(small, text)[0][-1].softmax(0).topk(8).values
                checked.append((len(path), tiny.error(torch.tensor(list(guessed.values())), expected)))
        return cost

    drafter.prepare, drafter.model.worth = prepare_and_check, 1e3
    trunk = engine.prefill(tiny.ids(30))
    forks = [engine.prefill(part, after=trunk) for part in (tiny.ids(4, 1), tiny.vectors(3, 64), [270, 9])]
    engine.generate([*forks, trunk.cut(11), engine.prefill([7, 8], after=forks[1])], 24, stop_ids=[])
    engine.generate([tiny.ids(40, seed) for seed in (7, 8)], 6, stop_ids=[])  # in the slots of those
    engine.generate([forks[0]], 6, stop_ids=[])
    assert preempted and len(checked) > 50 and max(checked)[0] > 0
    assert max(error for _, error in checked) < 1e-4


@pytest.mark.skipif(tiny.DEVICE == "cuda", reason="on a GPU it keeps the model's precision")
def test_one_that_outgrows_the_cache_runs_in_int8(model, twin, monkeypatch):
    monkeypatch.setattr("latentfuse.model.drafters.CACHED_BYTES", 0)
    engine = tiny.draft_freely(tiny.engine(model, drafter=twin))
    assert engine.scheduler.speculator.drafter.model.runner.decoder.weights.head.units is not None
    [output] = engine.generate(PROMPTS[:1], 30, stop_ids=[])
    assert output.token_ids == tiny.greedy(model, PROMPTS[0], 30, stop_ids=()) and output.steps < 10


def passes_of(engine, cost):
    """The rows of the model's steps and of the drafter's, on a machine where they take `cost(rows)` and a tenth."""
    speculator, steps, passes = engine.scheduler.speculator, [], []
    for holder, rows, share in (speculator, steps, 1.0), (speculator.drafter, passes, 0.1):
        if hasattr(holder, "costs"):
            costs = holder.costs = StepCosts(lambda rows: rows)
            costs.record = lambda count, _, costs=costs, rows=rows, share=share: (
                rows.append(count),
                StepCosts.record(costs, count, share * cost(count)),
            )
    speculator.drafter._timed = False
    return steps, passes


def test_a_drafter_that_guesses_wrong_costs_under_three_percent(model, tmp_path):
    def seconds(**options):
        engine = tiny.engine(model, batch_invariant=True, **options)
        steps, passes = passes_of(engine, cost := lambda rows: 100.0 * (30 + rows))
        engine.generate([tiny.ids(20, seed) for seed in range(1)], 400, stop_ids=[], temperature=1.0)
        return sum(map(cost, steps)) + sum(map(cost, passes)) / 10, len(passes)

    (misled, passes), (default, _) = seconds(drafter=saved(sharpened(tiny.model(seed=9)), tmp_path)), seconds()
    assert passes > 10 and misled < 1.03 * default


def test_it_is_skipped_where_ngrams_are_sure_or_the_batch_is_full(model, twin):
    engine = tiny.engine(model, drafter=twin, batch_invariant=True, kv_tokens=8192)
    _, passes = passes_of(engine, lambda rows: 100.0 * max(rows, 16))
    counts = []
    for prompts in ([PROMPTS[:1]] * 6) + [[tiny.ids(9, seed) for seed in range(1, 49)]]:
        engine.generate(prompts, 64, stop_ids=[])
        counts.append(len(passes))
        passes.clear()
    assert counts[5] < counts[0] / 2 and counts[6] < 8  # one of its 64 steps finds out what rows cost


def test_scoring_and_short_answers_to_long_prompts_cost_it_nothing(model, twin):
    engine = tiny.engine(model, drafter=twin, batch_invariant=True)
    _, passes = passes_of(engine, lambda rows: 100.0 * (30 + rows))
    engine.generate(PROMPTS[:1], 20, stop_ids=[])
    assert passes
    passes.clear()
    engine.score(tiny.ids(50), tiny.vectors(4, 2, 64))
    engine.generate([tiny.ids(900)], 8, stop_ids=[])
    assert not passes


def other_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<other>"])
    return tokenizer


def test_one_that_does_not_fit_is_refused_before_weights_are_read(model, tmp_path, monkeypatch):
    ours = tiny.tokenizer()
    ours.add_tokens(["<ours>"])
    folder, other = saved(model, tmp_path / "model", ours), saved(model, tmp_path / "other", other_tokenizer())
    tiny.model(vocab_size=300).save_pretrained(tmp_path / "bare")
    tiny.config("gpt2").save_pretrained(tmp_path / "gpt2")
    monkeypatch.setattr(Pretrained, "read", lambda *_: pytest.fail("weights were read"))
    refusals = {
        "its token 260 is '<other>' and the model's is '<ours>'": other,
        "it has 300 tokens and the model has 272": tmp_path / "bare",
        "drafter .*gpt2 cannot be used: architecture 'gpt2'": tmp_path / "gpt2",
        "drafter '.*nowhere' is not a folder": tmp_path / "nowhere",
    }
    for reason, drafter in refusals.items():
        with pytest.raises(ValueError, match=reason):
            Engine(folder, drafter=drafter)
    with pytest.raises(ValueError, match="needs speculation"):
        Engine(folder, drafter=folder, speculate=False)
    with pytest.raises(TypeError, match="drafter must be a hub id or a folder"):
        Engine(folder, drafter=model)
