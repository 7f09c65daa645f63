"""Sampling, stop strings, thinking budgets and conversations reach every method's answer."""

from dataclasses import replace

import pytest
import tiny
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from latentfuse import Feedback, Question
from latentfuse.methods import METHODS, CoT, LatentSeek, SelfConsistency
from latentfuse.methods.shared.judge import Judge
from latentfuse_kernels import philox

THINKING = tiny.TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
SMALL = {"steps": 2, "rounds": 1, "rollouts": 2, "latents": 3, "samples": 2, "critique_tokens": 4, "night": False}


def small(name):
    method = METHODS[name]()
    return replace(method, **{key: value for key, value in SMALL.items() if hasattr(method, key)})


@pytest.fixture(scope="module")
def engine():
    return tiny.draft_freely(tiny.engine())


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 1.0, 0.3), (20, 0.5, 0.4), (0, 0.8, 0.25)])
def test_min_p_keeps_what_transformers_keeps(engine, top_k, top_p, min_p):
    warpers = [TemperatureLogitsWarper(0.8), TopKLogitsWarper(top_k or 999), TopPLogitsWarper(top_p)]
    reference, prompt, tokens = tiny.model(), tiny.ids(6), []
    for at in range(30):
        scores = tiny.forward(reference, prompt + tokens)[0][-1:]
        for warper in [*warpers, MinPLogitsWarper(min_p)]:
            scores = warper(None, scores)
        tokens.append(int((scores[0] + philox.gumbel(7, tiny.VOCABULARY, at)).argmax()))
    how = {"temperature": 0.8, "top_k": top_k, "top_p": top_p, "key": 7, "stop_ids": ()}
    assert engine.generate(prompt, 30, min_p=min_p, **how)[0].token_ids == tokens
    assert engine.generate(prompt, 30, **how)[0].token_ids != tokens


@pytest.mark.parametrize("name", METHODS)
def test_every_method_samples_as_the_question_says(engine, name):
    def tokens(**settings):
        return engine.solve("Why?", small(name), max_new_tokens=12, **settings)[0].token_ids

    if name == "self-consistency":  # its own temperature wins
        assert tokens() == tokens(temperature=3.0) != tokens(min_p=1.0)
    else:
        assert tokens() == tokens(temperature=3.0, top_k=1) == tokens(temperature=3.0, min_p=1.0)
        assert tokens() != tokens(temperature=3.0) == tokens(temperature=3.0)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_ends_at_a_stop_string_and_streams_no_part_of_it(engine, name):
    stop, pieces = tuple("aeiouAEIOU012345"), []
    question = Question("Why?", max_new_tokens=80, stop=stop)
    [(_, solution)] = engine.stream(question, small(name), on_text=lambda _, text: pieces.append(text))
    assert solution.finish_reason == "stop" and not set(stop) & set(solution.text)
    assert "".join(pieces) == solution.text


def test_a_stop_string_of_several_tokens(engine):
    script = engine.chat.encode("one EN two END three")

    def say(tokens, logits):
        logits[script[len(tokens)]] = 1e4

    [output] = engine.generate("Go", len(script), process=say, stop=["three", "END"])
    assert (output.text, output.finish_reason, output.token_ids) == ("one EN two ", "stop", script[:14])

    async def answer(model):
        model.on_text = pieces.append
        return await model.generate("Go", max_new_tokens=len(script), process=say, stop="END", final=True)

    pieces = []
    assert engine.run(answer).text == "".join(pieces) == "one EN two "
    with pytest.raises(ValueError, match="none of them empty"):
        engine.generate("Go", 2, stop="")


@pytest.mark.parametrize("name", METHODS)
def test_every_method_closes_its_thought_at_the_budget(name):
    engine = tiny.engine(tokenizer=tiny.tokenizer(THINKING))
    [solution] = engine.solve("Why?", small(name), max_new_tokens=24, thinking_budget=5)
    assert solution.token_ids[5:16] == engine.chat.encode("\n</think>\n\n")


def test_after_the_budget_the_answer_is_the_model_s_own(engine):
    thinker = tiny.draft_freely(tiny.engine(tokenizer=tiny.tokenizer(THINKING)))
    [solution] = thinker.solve("Why?", CoT(), max_new_tokens=24, thinking_budget=4)
    prompt, closing = thinker.chat.ask(Question("Why?")), thinker.chat.encode("\n</think>\n\n")
    start = tiny.greedy(tiny.model(), prompt, 4) + closing
    assert solution.token_ids == start + tiny.greedy(tiny.model(), prompt + start, 24 - len(start))
    plain, budgeted = (engine.solve("Why?", CoT(), max_new_tokens=9, thinking_budget=it)[0] for it in (None, 2))
    assert plain.token_ids == budgeted.token_ids  # no thought was opened


@pytest.mark.parametrize(
    ("said", "budget", "text"),
    [("<think>abcdefg", 9, "<think>ab"), ("<think>abcdefg", 0, "<think>"), ("<think></think>", 15, None)],
)
def test_a_thought_that_the_model_opens_itself(engine, said, budget, text):
    script = engine.chat.encode(said + "." * 20)

    def say(tokens, logits):
        logits[script[len(tokens)]] = 1e4

    [output] = engine.generate("Go", 24, process=say, thinking_budget=budget)
    assert output.text == (f"{text}\n</think>\n\n" if text else said).ljust(24, ".")


def test_a_written_verdict_stays_greedy(engine):
    verdicts = []

    class Spy(LatentSeek):
        async def solve(self, question, model):
            account, judge = model.account, Judge(self, {"Right?": 1}, question, model)
            answer = await model.generate("Go", max_new_tokens=3, temperature=0, stop=())
            await judge.quality([answer])
            verdicts.append(account.generated_tokens)
            return await CoT().solve(question, model)

    for settings in ({}, {"temperature": 5.0, "stop": list("aeiouAEIOU0123456789")}):
        engine.solve("Why?", Spy(verdicts="written", verdict_tokens=60), max_new_tokens=2, **settings)
    assert verdicts[0] == verdicts[1]


def test_examples_and_a_conversation_are_turns_of_the_chat(engine):
    def messages(*texts):
        return [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 3, texts, strict=False)]

    system, examples, chat = (
        [{"role": "system", "content": "Be brief."}],
        messages("1+1?", "2"),
        messages("Hi", "Ho", "Why?"),
    )
    prompt = tiny.tokenizer().apply_chat_template(system + examples + chat, add_generation_prompt=True)["input_ids"]
    [solution] = engine.solve(system + chat, CoT(), max_new_tokens=8, examples=examples, instruction="")
    assert solution.token_ids == tiny.greedy(tiny.model(), prompt, 8)
    with pytest.raises(ValueError, match="end with the user's turn"):
        engine.solve([examples], CoT())


def test_self_consistency_keeps_every_sample(engine):
    [solution] = engine.solve("Why?", SelfConsistency(samples=3), max_new_tokens=5)
    assert len({tuple(it.token_ids) for it in solution.samples}) == 3 and solution.output in solution.samples


def test_log_probabilities_and_the_head_are_those_of_transformers(engine):
    prompt = tiny.ids(6)
    [output] = engine.generate(prompt, 9, temperature=1.5, logprobs=True, hidden_states=2, stop_ids=())
    logits = tiny.forward(tiny.model(), prompt + output.token_ids)[0][5:-1]
    assert output.logprobs == pytest.approx(logits.log_softmax(1)[range(9), output.token_ids].tolist(), abs=1e-4)
    assert tiny.error(engine.logits(output.hidden_states), logits[:2]) < 1e-4


@pytest.mark.parametrize("kind", ["hidden", "soft"])
def test_feedback_takes_a_function(engine, kind):
    def mix(hidden, logits):
        return 0.05 * hidden + 0.01 * logits[:64]

    reference, prompt, tokens = tiny.model(), tiny.ids(7), []
    inputs = tiny.embed(reference, prompt)
    for _ in range(3):
        logits, hidden = (it[-1] for it in tiny.forward(reference, inputs))
        tokens += [int(logits.argmax())] * (kind == "soft")
        inputs = torch.cat([inputs, mix(hidden, logits)[None]])
    [output] = engine.generate(prompt, 8, feedback=Feedback(kind, 3, function=mix), stop_ids=())
    assert output.token_ids == tokens + tiny.greedy(reference, inputs, 8 - len(tokens), ())
    with pytest.raises(ValueError, match=r"shape \[64\], not \[272\]"):
        engine.generate(prompt, 8, feedback=Feedback(kind, 3, function=lambda hidden, logits: logits))


@pytest.mark.parametrize("steps", [0, 3])
def test_no_new_tokens_leave_a_context_to_go_on_from(engine, steps):
    prompt, feedback = tiny.ids(7), Feedback("hidden", steps)
    [silent] = engine.generate(prompt, 0, feedback=feedback, keep_context=True, logprobs=True)
    assert (silent.token_ids, silent.text, silent.logprobs, len(silent.context)) == ([], "", [], 7 + steps)
    assert engine.generate(silent.context, 5)[0].token_ids == engine.generate(prompt, 5, feedback=feedback)[0].token_ids
