"""Taps against forward hooks in transformers."""

import copy
import pickle
from contextlib import ExitStack

import pytest
import tiny
import torch
from tiny import DEVICE, FAMILIES, error

from latentfuse import Feedback, Solution, Tap, compat

PROMPT = tiny.ids(11)
V, W = (10 * tiny.vectors(64, seed=seed) for seed in (1, 2))


def hooked(model, inputs, edits=(), read=()):
    """Logits, and the output of each layer in `read`. An edit is (layer, {position: function of the row})."""
    decoder, seen = compat.decoder(model), {}

    def hook(layer):
        def run(module, arguments, output):
            output = output.clone()
            for own, changes in edits:
                for position, change in changes.items() if own == layer else ():
                    if position < output.shape[1]:
                        output[0, position] = change(output[0, position])
            seen[layer] = output[0]
            return output

        return (decoder.norm if layer == "final" else decoder.layers[layer]).register_forward_hook(run)

    with ExitStack() as stack:
        for layer in {*read, *(layer for layer, _ in edits)}:
            stack.enter_context(hook(layer))
        return tiny.forward(model, inputs)[0], [seen[layer] for layer in read]


def adding(layer, vector, positions):
    return layer, dict.fromkeys(positions, lambda row: row + vector)


def replacing(layer, vectors, positions):
    return layer, {at: (lambda _, it=it: it) for at, it in zip(positions, vectors, strict=True)}


def hooked_greedy(model, prompt, count, edits):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(hooked(model, tokens, edits)[0][-1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_reads_and_edits_and_the_context_keeps_the_edits(family):
    model, rows = tiny.model(family, hidden_size=64, num_attention_heads=4), 5 * tiny.vectors(2, 64)
    engine = tiny.engine(copy.deepcopy(model))
    taps = [Tap.add(0, V, slice(1, None)), Tap.replace(0, rows, [0, 4]), Tap.add(0, W, 4), Tap.add("final", W, -1)]
    edits = [adding(0, V, range(4, 11)), replacing(0, rows, [3, 7]), adding(0, W, [7]), adding("final", W, [10])]
    reads = [Tap.read(0), Tap.read(-1, slice(None, None, 3)), Tap.read("final", [2, -1])]
    start = engine.prefill(PROMPT[:3])
    context = engine.prefill(PROMPT[3:], after=start, hidden_states=True, taps=[*reads, *taps])
    logits, (first, second, final) = hooked(model, PROMPT, edits, [0, 1, "final"])
    expected = first[3:], second[3::3], final[[5, 10]], final[3:]
    for found, wanted in zip([*context.readings, context.hidden_states], expected, strict=True):
        assert error(found, wanted) < 2e-5
    assert torch.equal(pickle.loads(pickle.dumps(context)).readings[1], context.readings[1])
    engine.scheduler.drop_kv()
    assert error(engine.run(lambda model: model.last(context))[0], logits[-1]) < 2e-5
    outputs = engine.generate([context, context.cut(8), start], 8, stop_ids=[])
    kept = [(layer, {at: it for at, it in changes.items() if at < 8}) for layer, changes in edits]
    assert outputs[0].token_ids == hooked_greedy(model, PROMPT, 8, edits)
    assert outputs[1].token_ids == hooked_greedy(model, PROMPT[:8], 8, kept)
    assert outputs[2].token_ids == tiny.greedy(model, PROMPT[:3], 8, ())


@pytest.mark.parametrize("max_rows", [4, 512])
def test_score_takes_vectors_for_each_candidate(max_rows):
    engine, model = tiny.engine(), tiny.model()
    engine.scheduler.max_rows = max_rows
    ids, shifts = torch.tensor([tiny.ids(5, seed) for seed in range(3)]), 9 * tiny.vectors(3, 2, 64)
    taps = [
        Tap.add(0, shifts, [1, 3]),
        Tap.replace("final", shifts[:, :1], -1),
        Tap.add(1, V),
        Tap.read(1, slice(2, 5)),
    ]
    scores = engine.score(PROMPT, ids, logits=True, taps=taps)
    for number, (tokens, shift) in enumerate(zip(ids.tolist(), shifts, strict=True)):
        edits = [adding(0, shift[0], [12]), adding(0, shift[1], [14]), replacing("final", shift[:1], [15])]
        logits, [stream] = hooked(model, PROMPT + tokens, [*edits, adding(1, V, range(11, 16))], [1])
        assert error(scores.logits[number], logits[11:]) < 2e-5
        assert error(scores.readings[0][number], stream[13:]) < 2e-5


SETUPS = {
    "plain": {},
    "eager": {"enforce_eager": True},
    "read late": {"speculate": False},
    "preempted": {"kv_tokens": 70},
    "drafts": {},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_steered_and_plain_answers_share_steps(setup, monkeypatch):
    monkeypatch.setattr("latentfuse.runtime.schedule.generate.GROWTH", 0)  # so that answers are preempted
    engine, model, shifts = tiny.engine(**SETUPS[setup]), tiny.model(), 8 * tiny.vectors(6, 64)
    engine.scheduler.read_late |= setup in ("read late", "preempted")
    preempt, preempted = engine.scheduler._preempt, []
    engine.scheduler._preempt = lambda: preempted.append(preempt())
    steering = [Tap.add(0, V / 5), Tap.add("final", shifts, slice(-1, 16)), Tap.read(0), Tap.read(1, [3, 20, 40])]
    edits = [adding(0, V / 5, range(99)), *(adding("final", it, [10 + at]) for at, it in enumerate(shifts))]

    async def three(model):
        options = {"max_new_tokens": 30, "stop_ids": [], "hidden_states": 12, "keep_context": True}
        return await model.gather(model.generate(PROMPT, taps=taps, **options) for taps in ((), steering, steering))

    if setup == "drafts":
        tiny.draft_freely(engine).run(three)
    plain, *steered = engine.run(three)
    assert plain.token_ids == tiny.greedy(model, PROMPT, 30, ()) and plain.readings == ()
    tokens = hooked_greedy(model, PROMPT, 34, [adding(0, V / 5, range(41)), *edits[1:]])
    _, (first, second, final) = hooked(model, PROMPT + tokens[:29], edits, [0, 1, "final"])
    for output in steered:
        assert output.token_ids == tokens[:30] != plain.token_ids
        assert error(output.readings[0], first) < 2e-5 and error(output.readings[1], second[[3, 20]]) < 2e-5
        assert error(output.hidden_states, final[10:22]) < 2e-5
    assert bool(preempted) == (setup == "preempted") and (setup != "drafts" or steered[0].steps < 15)
    engine.scheduler.drop_kv()
    assert engine.generate([steered[1].context], 4, stop_ids=[])[0].token_ids == tokens[30:]


def test_after_a_context_position_t_predicts_token_t():
    engine, model, shifts = tiny.engine(), tiny.model(), 20 * tiny.vectors(3, 64)
    context = engine.prefill(PROMPT, taps=Tap.add(0, V))
    [output] = engine.generate([context], 6, stop_ids=[], taps=Tap.add(0, shifts, slice(3)))
    edits = [adding(0, V, range(11)), *(adding(0, it, [10 + at]) for at, it in enumerate(shifts))]
    assert output.token_ids == hooked_greedy(model, PROMPT, 6, edits)


def test_a_hidden_state_that_is_fed_back_is_the_edited_one():
    engine, model = tiny.engine(), tiny.model()
    [output] = engine.generate([PROMPT], 4, feedback=Feedback("hidden", 1), taps=Tap.replace("final", V, -1))
    assert output.token_ids == tiny.greedy(model, torch.cat([tiny.embed(model, PROMPT), V[None]]), 4)


def test_a_method_s_taps_reach_the_shared_opening_of_its_own_prompt_alone():
    class Steered:
        async def solve(self, question, model):
            taps = Tap.add(0, V) if question.text == "a" else ()
            return Solution(await model.generate(model.chat.ask(question), max_new_tokens=6, taps=taps))

    engine, model = tiny.engine(), tiny.model()
    for text, solution in zip("bab", engine.solve(list("bab"), Steered(), instruction=""), strict=True):
        prompt = engine.chat.pieces([{"role": "user", "content": text}])[0]
        assert solution.token_ids == hooked_greedy(model, prompt, 6, [adding(0, V, range(99))] * (text == "a"))


def test_a_plain_row_keeps_its_bits_beside_a_steered_one():
    engine, candidates = tiny.engine(tiny.model().bfloat16(), batch_invariant=True), tiny.vectors(2, 3, 64)
    taps = [Tap.add(layer, V) for layer in (0, 1, "final")]
    both = engine.run(lambda it: it.gather(it.score(PROMPT, candidates, logits=True, taps=own) for own in ((), taps)))
    assert torch.equal(both[0].logits, engine.score(PROMPT, candidates, logits=True).logits)


def test_vectors_are_copied_and_many_of_them_run_eagerly():
    engine, model, prompt = tiny.engine(), tiny.model(), tiny.ids(500)
    shifts = tiny.vectors(500, 64)
    context = engine.prefill(prompt, taps=[Tap.add(layer, shifts) for layer in (0, 0, 1, 1)])
    edits = [
        (layer, {at: (lambda row, it=it: row + 2 * it) for at, it in enumerate(shifts.clone())}) for layer in (0, 1)
    ]
    shifts.zero_()
    engine.scheduler.drop_kv()
    assert error(engine.run(lambda it: it.last(context))[0], hooked(model, prompt, edits)[0][-1]) < 2e-5


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests run the kernels themselves")
def test_through_tritons_interpreter(monkeypatch):
    gpu = pytest.importorskip("latentfuse_kernels.gpu")
    ops = gpu.GpuOps(torch.device("cpu"), target=gpu.Target(80, 2, 1 << 17))
    monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", lambda *_: ops)
    taps = [Tap.add(0, V, [1, 3]), Tap.replace("final", W, 2), Tap.read(0), Tap.read("final")]
    context = tiny.engine(enforce_eager=True).prefill(PROMPT[:4], taps=taps)
    _, expected = hooked(tiny.model(), PROMPT[:4], [adding(0, V, [1, 3]), replacing("final", [W], [2])], [0, "final"])
    assert max(map(error, context.readings, expected)) < 2e-5


@pytest.mark.parametrize(
    ("taps", "message"),
    [
        (Tap.read(2), 'from 0 to 1, or "final"'),
        (Tap.read("norm"), 'or "final"'),
        (Tap.read(0, 11), "11 own rows"),
        (Tap.read(0, -12), "11 own rows"),
        (Tap.read(0, [3, 3]), "must increase"),
        (Tap.read(0, slice(None, None, -1)), "must increase"),
        (Tap.read(0, slice(20, 30)), "11 own rows"),
        (Tap.read(0, torch.ones(11, dtype=torch.bool)), "an integer, a slice or a list"),
        (Tap.read(0, 1.5), "an integer, a slice or a list"),
        (Tap.add(0, torch.zeros(63)), r"\[64\] or \[11, 64\]"),
        (Tap.add(0, torch.zeros(3, 64)), r"\[64\] or \[11, 64\]"),
        (Tap.add(0, torch.zeros(2, 11, 64)), r"not torch.float32 \[2, 11, 64\]"),
        (Tap.add(0, torch.full([64], torch.nan)), "hold NaN"),
        ({0: V}, "Tap.read, Tap.add or Tap.replace"),
    ],
)
def test_a_bad_tap_is_named(taps, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.engine().prefill(PROMPT, taps=taps)


def test_passing_a_context_s_taps_again_steers_its_last_row_once():
    engine, taps = tiny.engine(), [Tap.add(0, V), Tap.read(0, 0)]
    expected = hooked_greedy(tiny.model(), PROMPT, 12, [adding(0, V, range(99))])
    context, tokens = engine.prefill(PROMPT, taps=taps), []
    for _ in range(4):
        [output] = engine.generate([context], 3, stop_ids=[], taps=taps, keep_context=True)
        [stream] = hooked(tiny.model(), PROMPT + tokens, [adding(0, V, range(99))], [0])[1]
        assert error(output.readings[0], stream[-1:]) < 2e-5
        context, tokens = output.context, tokens + output.token_ids
    assert tokens == expected and len(context.edits) == 1
