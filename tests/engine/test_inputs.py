"""Input as researchers have it to hand, and results as they keep them."""

import copy
import pickle
from dataclasses import asdict

import numpy as np
import pytest
import tiny
import torch

from latentfuse import Engine, Question
from latentfuse.methods import LTPO, CoT

IDS = tiny.ids(7)
ROWS = tiny.embed(tiny.model(), IDS)


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


@pytest.mark.parametrize(
    "prompt",
    [
        tuple(IDS),
        np.array(IDS, np.uint16),
        list(np.array(IDS)),
        torch.tensor(IDS, dtype=torch.int32),
        torch.tensor([IDS]),
        np.array([IDS]),
        ROWS.double().numpy(),
        ROWS[None],
        ROWS.T.contiguous().T.requires_grad_(),
    ],
)
def test_a_prompt_in_any_form_alone_or_in_a_list(engine, prompt):
    outputs = [*engine.generate(prompt, 4), *engine.generate(iter([prompt, engine.prefill(prompt)]), 4)]
    assert [output.token_ids for output in outputs] == [tiny.greedy(tiny.model(), IDS, 4)] * 3


def test_batches_and_empty_lists(engine):
    texts = ["one", "two"]
    assert engine.generate(np.array(texts), 3)[1].token_ids == engine.generate(texts, 3)[1].token_ids
    assert len(engine.generate(torch.tensor([IDS] * 3), 1)) == len(engine.generate(ROWS.expand(3, -1, -1), 1)) == 3
    assert engine.generate([]) == engine.solve([], CoT()) == []
    assert engine.embed([]).shape == (0, 64)


def test_a_tokenizers_output_is_not_read_as_its_keys(engine):
    with pytest.raises(TypeError, match="not BatchEncoding; pass its input_ids"):
        engine.generate(tiny.tokenizer()("Why?"))


def test_candidates_in_any_form(engine):
    rows = tiny.vectors(3, 2, 64).bfloat16()
    expected = engine.score(IDS, rows.float()).top_logprobs
    for candidates in (rows, list(rows), rows.double().numpy(), rows.float().tolist()):
        assert torch.equal(engine.score(IDS, candidates, np.int64(10)).top_logprobs, expected)
    leaves = [row.clone().requires_grad_() for row in rows]
    engine.score(IDS, leaves).confidence.sum().backward()
    assert tiny.error(torch.stack([leaf.grad for leaf in leaves]), engine.gradient(IDS, rows)[1]) < 2**-8


def test_numpy_numbers_give_the_same_draws(engine):
    def draws(whole, real):
        [output] = engine.generate([IDS], whole(9), seed=whole(3), top_k=whole(50), temperature=real(1.5))
        [solution] = engine.solve(["Why?"], LTPO(steps=2), seed=whole(3), max_new_tokens=whole(2))
        return output.token_ids, solution.trace

    assert draws(np.int8, np.float32) == draws(int, float)


def test_stop_ids_in_any_form_reach_every_prompt(engine):
    free = tiny.greedy(tiny.model(), IDS, 3)
    for stop_ids in (free[-1], torch.tensor(free[-1]), iter(free[-1:]), torch.tensor(free[-1:]), np.array(free[-1:])):
        assert [output.token_ids for output in engine.generate([IDS] * 2, 9, stop_ids=stop_ids)] == [free] * 2
    with pytest.raises(TypeError, match=r"stop_ids must be token ids, not \['.'\]"):
        engine.generate([IDS], stop_ids=["."])


def test_hidden_states_true_means_all(engine):
    assert engine.generate([IDS], 5, hidden_states=True)[0].hidden_states.shape == (5, 64)


def test_stream_takes_what_solve_takes(engine):
    [(_, solution)] = engine.stream(iter(["Why?"]), CoT())
    assert solution.token_ids == engine.solve("Why?", CoT())[0].token_ids


def test_results_can_be_copied_and_pickled(engine):
    [output] = engine.generate([IDS], 3, hidden_states=3, keep_context=True)
    for context in (copy.deepcopy(output).context, asdict(output)["context"], copy.copy(output.context)):
        assert engine.generate([context], 2)[0].token_ids == tiny.greedy(tiny.model(), IDS, 5)[3:]
    results = output, engine.score(IDS, ROWS[None]), engine.solve(["Why?"], LTPO(steps=1), max_new_tokens=2)
    stored = pickle.dumps(results)
    assert len(stored) < 4 * engine.kv_tokens  # the pool's list of slots stays behind
    loaded, scores, solutions = pickle.loads(stored)
    assert loaded.context.token_ids() == IDS + output.token_ids and solutions == results[2]
    assert torch.equal(scores.confidence, results[1].confidence)
    with pytest.raises(ValueError, match="unpickled"):
        engine.generate([loaded.context])


def test_a_tokenizer_by_its_folder(tiny_checkpoint):
    engine = Engine(tiny.model(), tokenizer=tiny_checkpoint, kv_tokens=64)
    assert engine.chat.encode("Why?", at_start=True) == tiny.tokenizer().encode("Why?")


def test_text_that_cannot_be_asked(engine):
    with pytest.raises(ValueError, match=r"ud83d.* position 3"):
        engine.generate(["Why\ud83d"])
    with pytest.raises(ValueError, match="27 choices"):
        engine.solve([Question("Which?", ("this",) * 27)], CoT())
