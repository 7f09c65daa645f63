"""Prefill, score and fork against transformers, and what bad input gets."""

import gc
import re

import pytest
import tiny
import torch
from tiny import error

from latentfuse import Engine, Question, Solution


@pytest.fixture(scope="module")
def reference():
    return tiny.model()


@pytest.fixture
def engine():
    return tiny.engine()


def test_scores(engine, reference):
    prompt, candidates = tiny.ids(13), tiny.vectors(5, 3, 64)
    scores = engine.score(engine.prefill(prompt), candidates, top_k=7, hidden_states=True)
    for index, candidate in enumerate(candidates):
        logits, hidden = tiny.forward(reference, torch.cat([tiny.embed(reference, prompt), candidate]))
        expected = logits[-3:].log_softmax(-1).topk(7)
        assert error(scores.top_logprobs[index], expected.values) < 1e-5
        assert error(scores.confidence[index], -expected.values.mean()) < 1e-5
        assert error(scores.hidden_states[index], hidden[-3:]) < 1e-5
        assert scores.top_ids[index].tolist() == expected.indices.tolist()


def test_candidates_cost_only_their_own_rows(reference):
    """40 candidates on a 100-token prompt, in a pool with room for two of them."""
    prompt, candidates = tiny.ids(100), tiny.vectors(40, 9, 64)
    tight = tiny.engine(kv_tokens=118)
    assert error(tight.score(prompt, candidates).confidence, tiny.engine().score(prompt, candidates).confidence) < 1e-6
    assert tight.kv_tokens_used == 0


def test_chunked_prefill_and_candidates_longer_than_a_step(engine, reference):
    engine.scheduler.max_rows = 7
    prompt, candidates = tiny.ids(30), tiny.vectors(2, 10, 64)
    context = engine.prefill(prompt, hidden_states=True)
    assert error(context.hidden_states, tiny.forward(reference, prompt)[1]) < 1e-5
    expected = tiny.forward(reference, torch.cat([tiny.embed(reference, prompt), candidates[1]]))[0][-10:]
    assert error(engine.score(context, candidates, logits=True).logits[1], expected) < 1e-5


def test_forks_share_kv_and_leave_their_parent_as_it_was(engine, reference):
    prompt = tiny.ids(8)
    three = engine.prefill(prompt[:3], hidden_states=True)
    five = engine.prefill(prompt[3:5], after=three, hidden_states=True)
    other = engine.prefill(tiny.ids(4, seed=1), after=five.cut(4))
    assert engine.kv_tokens_used == 9
    assert error(torch.cat([three.hidden_states, five.hidden_states]), tiny.forward(reference, prompt[:5])[1]) < 1e-5
    outputs = engine.generate([three, five, other], 6)
    prompts = prompt[:3], prompt[:5], prompt[:4] + tiny.ids(4, seed=1)
    assert [output.token_ids for output in outputs] == [tiny.greedy(reference, each, 6) for each in prompts]
    del three, five, other
    assert engine.kv_tokens_used == 0


def test_hidden_states_of_prompts_that_share_a_prefix(engine, reference):
    prompts = [tiny.ids(8)[:length] for length in (3, 5, 8)]
    contexts = engine.run(lambda model: model.gather(model.prefill(each, hidden_states=True) for each in prompts))
    for prompt, context in zip(prompts, contexts, strict=True):
        assert error(context.hidden_states, tiny.forward(reference, prompt)[1]) < 1e-5


def test_vectors_edited_in_place(engine, reference):
    inputs = tiny.embed(reference, tiny.ids(9))
    inputs[4] = tiny.vectors(64)
    runs = []
    for _ in range(3):
        runs.append((engine.prefill(inputs), tiny.greedy(reference, inputs, 8)))
        inputs[4] *= -1
    assert runs[0][1] != runs[1][1]
    engine.scheduler.allocator.evict_all()  # what is computed again must be what was given
    assert [engine.generate([context], 8)[0].token_ids for context, _ in runs] == [tokens for _, tokens in runs]


@pytest.mark.parametrize("size", [2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 448, 512])
def test_prompts_around_every_block_and_bucket_size(engine, reference, size):
    for length in sorted({1, size - 1, size, size + 1, 2 * size}):
        prompt = tiny.ids(length, seed=length)
        assert [engine.generate([prompt], 2)[0].token_ids for _ in "ab"] == [tiny.greedy(reference, prompt, 2)] * 2


def test_padding_rows_write_nowhere(monkeypatch):
    """Three live rows padded to four, one of them in the pool's last slot."""
    caches = []
    for padded in (True, False):
        engine = tiny.engine(kv_tokens=5, enforce_eager=not padded)
        monkeypatch.setattr(engine.checkpoint.ops, "bucket", lambda rows, outputs: (4, 4))
        engine.scheduler.runner.kv.fill_(7)
        kept = engine.prefill(tiny.ids(3), after=engine.prefill(tiny.ids(2)))
        assert engine.kv_tokens_used == len(kept) == 5
        caches.append(engine.scheduler.runner.kv)
    assert torch.equal(*caches)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        (torch.full((2, 64), torch.nan), "NaN at index [0, 0]"),
        (torch.zeros(2, 63), "[n, 64], not [2, 63]"),
        (torch.zeros(3, 2, 64), "[n, 64], not [3, 2, 64]"),
        (torch.zeros(64), "not [64] floats"),
        ([5, 272], "token id 272 is outside the vocabulary of 272"),
        ([5, -1], "token id -1"),
        ([1.5], "must be integers"),
        ([[5, 6]], "must be 1-D"),
        (["Hi", [5]], "join parts with prefill"),
        ([], "empty"),
        ("", "empty"),
        ([5] * 4095, "context length of 4,096"),
        (None, "not NoneType"),
    ],
)
def test_a_bad_prompt_is_named_and_its_neighbours_are_unharmed(engine, reference, bad, named):
    with pytest.raises((ValueError, TypeError), match=re.escape(named)) as caught:
        engine.generate([tiny.ids(5), bad, tiny.ids(7)], 4)
    first, _, last = caught.value.results
    assert [first.token_ids, last.token_ids] == [tiny.greedy(reference, tiny.ids(count), 4) for count in (5, 7)]
    assert engine.kv_tokens_used == 0


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda engine: engine.score([5], torch.zeros(3, 64)), "[G, n, 64]"),
        (lambda engine: engine.score([5], torch.zeros(0, 2, 64)), "empty"),
        (lambda engine: engine.score([5], torch.zeros(1, 2, 64), top_k=273), "top_k"),
        (lambda engine: engine.generate([[5]], -1), "max_new_tokens"),
        (lambda engine: engine.generate([[5]], temperature=-1), "temperature"),
        (lambda engine: engine.generate([[5]], top_p=0), "top_p"),
        (lambda engine: engine.embed([272]), "272"),
        (lambda engine: engine.prefill([5], after=tiny.engine().prefill([5])), "another Engine"),
        (lambda engine: Engine(tiny.model(), kv_tokens=9).generate(["text"]), "needs a tokenizer"),
        (lambda engine: Engine("./no-such-folder"), "'./no-such-folder' is not a folder"),
        (lambda engine: Engine(tiny.model(), dtype="int8"), "int8"),
        (lambda engine: Engine(tiny.model(), device="gpu"), "'gpu'"),
    ],
)
def test_bad_arguments_are_named(engine, call, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        call(engine)


def test_a_dropped_engine_frees_its_pool_without_a_collection():
    import weakref

    gc.disable()
    try:
        engine = tiny.engine()
        engine.generate([tiny.ids(5)], 5)
        pool = weakref.ref(engine.scheduler.runner.kv)
        del engine
        assert pool() is None
    finally:
        gc.enable()


def test_a_runs_questions_share_their_system_prompt(reference):
    """Side by side in a pool that holds it once, and whole where a method asks for hidden states."""

    class Reading:
        async def solve(self, question, model):
            prompt = model.chat.ask(question)
            output = await model.generate(prompt, max_new_tokens=5)
            used.append(engine.kv_tokens_used)
            return Solution(output, {"rows": len((await model.prefill(prompt, hidden_states=True)).hidden_states)})

    engine, used = tiny.engine(), []
    questions = [Question(text, system="Be brief. " * 30, instruction="") for text in "abcd"]
    for question, solution in zip(questions, engine.solve(questions, Reading()), strict=True):
        assert solution.token_ids == tiny.greedy(reference, engine.chat.ask(question), 5)
        assert solution.trace["rows"] == len(engine.chat.ask(question))
    assert 300 < used[0] < 500 and engine.kv_tokens_used == 0
