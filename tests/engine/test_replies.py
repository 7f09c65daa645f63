"""Templates that print the date or open a thought, base models that run on, and streaming."""

import json
from dataclasses import dataclass

import pytest
import tiny
from tokenizers import AddedToken

from latentfuse import Engine, Question, Solution
from latentfuse.evaluation import Problem, grade
from latentfuse.methods import CoT, LatentSeek, SelfConsistency, SelfRefine
from latentfuse.methods.shared.judge import read_verdict
from latentfuse.methods.shared.rollouts import Rollouts
from latentfuse.text.chat import Chat
from latentfuse.text.detokenizer import Detokenizer

THINKING = tiny.TEMPLATE + "<think>\n\n"  # Jinja drops one closing newline


@dataclass
class Says:
    """Makes the model write `text`, and then stop."""

    text: str

    async def solve(self, question, model):
        script = [*model.chat.encode(self.text), 2]

        def force(tokens, logits):
            logits[script[len(tokens)]] = 1e4

        prompt, cap = model.chat.ask(question), question.max_new_tokens
        output = await model.generate(prompt, max_new_tokens=cap, process=force, final=True, keep_context=True)
        assert output.context.token_ids() == prompt + output.token_ids
        return Solution(output)


def said(text, tokenizer, question="Why?", cap=300):
    engine, pieces = tiny.engine(tokenizer=tokenizer), []
    [(_, solution)] = engine.stream(
        [Question(question, max_new_tokens=cap)], Says(text), None, lambda _, it: pieces.append(it)
    )
    assert "".join(pieces) == solution.text
    return solution


def test_a_template_s_date_is_fixed():
    chat = Chat(tiny.tokenizer("{{ strftime_now('%d %B %Y, %H:%M') }}" + tiny.TEMPLATE))
    assert chat.render(Question("?")).startswith("01 January 2026, 00:00<s>")


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("opened_by_template", [False, True])
def test_a_thought_that_is_cut_off_is_no_answer(special, opened_by_template):
    tokenizer = tiny.tokenizer(THINKING if opened_by_template else tiny.TEMPLATE)
    tokenizer.add_tokens([AddedToken(it, special=special) for it in ("<think>", "</think>")], special_tokens=special)
    text = ("" if opened_by_template else "<think>\n") + "maybe the answer is 5. Wait</think>The answer is 6."
    cut, whole = (said(text, tokenizer, cap=cap) for cap in (27 + 2 * (not opened_by_template), 99))
    assert cut.text == "<think>\nmaybe the answer is 5. Wait"
    verdict = grade(Problem("0", "Why?", "5"), cut.text, cut.finish_reason)
    assert (verdict.correct, verdict.status) == (False, "truncated")
    assert grade(Problem("0", "Why?", "6"), whole.text, whole.finish_reason).correct


@pytest.mark.parametrize("method", [SelfConsistency(2), LatentSeek(steps=1, threshold=0), SelfRefine(1, 4)])
def test_every_method_s_text_shows_the_open_thought(method):
    [solution] = tiny.engine(tokenizer=tiny.tokenizer(THINKING)).solve(["Why?"], method, max_new_tokens=12)
    assert solution.text.startswith("<think>\n") and solution.text.count("<think>") == 1
    assert solution.trace.get("votes", 0) == 0


@pytest.mark.parametrize("strictness", [None, 0.5])
def test_the_judge_replies_after_a_closed_thought(strictness):
    engine, prompts = tiny.engine(tokenizer=tiny.tokenizer(THINKING)), []
    submit = engine.scheduler.submit
    engine.scheduler.submit = lambda request: prompts.append(request.context.token_ids()) or submit(request)
    engine.solve(["Why?"], LatentSeek(steps=0, strictness=strictness), max_new_tokens=4)
    closed = [engine.chat.decode(ids).endswith("<think>\n\n</think>\n\n") for ids in prompts]
    assert closed == [True] * 4 * (strictness is not None) + [False] + [True] * 4  # an easy answer's checks come first


@pytest.mark.parametrize("template", [tiny.TEMPLATE, THINKING, None])
def test_thinking_is_refused_where_there_is_no_switch(template):
    with pytest.raises(ValueError, match="leave --thinking out"):
        Chat(tiny.tokenizer(template)).ask(Question("?", thinking=True))


@pytest.mark.parametrize(
    "rest",
    ["\n\nUser: And 3 + 4?", "\nQuestion: And 3 + 4?", "\n\n### Problem 2: 3 + 4?", "\n**Q:** 3 + 4?", "Human: 3 + 4?"],
)
@pytest.mark.parametrize("reply", ["So it is \\boxed{42}", "Question: how many?\nThe answer is 42."])
@pytest.mark.parametrize("template", [None, tiny.TEMPLATE.replace("<|end|>", "<pad>")], ids=["none", "untrained"])
def test_a_base_model_stops_at_a_turn_that_it_invents(reply, rest, template):
    solution = said(reply + rest + "\n\\boxed{7}", tiny.tokenizer(template))
    assert (solution.text, solution.finish_reason) == (reply, "stop")
    assert tiny.tokenizer().decode(solution.token_ids[:-1]) == reply


def test_a_base_model_stops_at_its_template_s_end_of_turn():
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("<|end|>", "<pad>"))
    assert said("\\boxed{42}<pad>\n<|turn|>user\n\\boxed{7}", tokenizer).text == "\\boxed{42}"


def test_headings_that_belong_to_the_reply_do_not_stop_it():
    parts = "Question 1: \\boxed{2}\nQuestion 2: \\boxed{5}"
    assert said(parts, tiny.tokenizer(None), "Question 1: a? Question 2: b?").text == parts
    doubt = "\\boxed{5}\n\nProblem: that is odd. So \\boxed{6}"
    assert said(doubt, tiny.tokenizer()).text == doubt


def test_streaming_decodes_each_token_a_few_times():
    chat, decoded = Chat(tiny.tokenizer()), []
    ids = chat.encode("añb €😀 " * 200) + chat.encode("€")[1:2] * 300 + [0] * 300 + tiny.ids(2000) + chat.encode("end")
    detokenizer = Detokenizer(lambda ids: decoded.append(len(ids)) or chat.decode(ids))
    assert "".join(detokenizer.new_text(ids[: end + 1]) for end in range(len(ids))) == chat.decode(ids)
    assert max(decoded) < 64


def test_a_byte_level_tokenizer_that_names_llama_s_class_keeps_its_spaces(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    config = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"tokenizer_class": "LlamaTokenizerFast"}))
    engine = Engine(tmp_path, kv_tokens=256)
    assert engine.chat.encode("a b\n c") == tiny.tokenizer().encode("a b\n c", add_special_tokens=False)
    assert "Why not?" in engine.chat.decode(engine.chat.ask(Question("Why not?")))
    assert engine.solve(["Why?"], CoT(), max_new_tokens=2)


@pytest.mark.parametrize("method", [SelfRefine(3), LatentSeek(steps=1, threshold=0)])
def test_a_cap_of_half_the_context_fits(method):
    model = tiny.model(max_position_embeddings=512)
    model.lm_head.weight[2] = 0
    [solution] = tiny.engine(model).solve(["Why?"], method, max_new_tokens=340)
    assert len(solution.token_ids) == 340 and solution.trace.get("out_of_room", True)


@pytest.mark.parametrize("turn", ["\n\nUser: And 3 + 4?\n\nAssistant: ", "\nQuestion: And 3 + 4?\nAnswer: "])
def test_a_stored_response_that_ran_on_is_graded_by_its_own_answer(turn):
    assert grade(Problem("0", "Why?", "42"), "It is \\boxed{42}." + turn + "\\boxed{7}", "length").correct
    assert grade(Problem("0", "Why?", "7"), "Step 1." + turn + "\\boxed{7}").correct


@pytest.mark.parametrize(
    "rest",
    [
        "\nuser\nAnd 1 + 1?\nassistant\n",
        "\nuser: And?",
        "\n\n[Question]\nAnd?",
        "\n### Problem\nAnd?",
        "\nProblem 2. And?",
        ". Question: And?",
        "<|turn|>user\nAnd?",
    ],
)
def test_other_ways_in_which_a_base_model_runs_on(rest):
    solution = said("\\boxed{42}" + rest + "\n\\boxed{2}", tiny.tokenizer(tiny.TEMPLATE.replace("<|end|>", "<pad>")))
    assert solution.text.removesuffix(".") == "\\boxed{42}"


@pytest.mark.parametrize(
    "working",
    [
        "The answer is found by counting legs.\nDog: 4\nHuman: 2\nTotal",
        "I will put the final answer in \\boxed{}.\n\n**Question:** how many?",
        "Step 1: restate.\n\n**Problem:** how many?",
        "Given: 6 rows of 7.\n\nQuestion: how many?",
        "Manager: 30\nAssistant: 12\n",
    ],
)
def test_working_that_looks_like_a_turn_is_kept(working):
    text = working + " \\boxed{42}"
    assert said(text, tiny.tokenizer(None), "There are 6 rows of 7.").text == text
    assert grade(Problem("0", "Why?", "42"), text).correct


def test_an_unboxed_result_ends_at_a_new_question():
    text = said("So there are 42.\n\nQuestion: And 1 + 1?", tiny.tokenizer(None), "There are 6 rows of 7.").text
    assert text == "So there are 42."


def test_an_answer_from_an_opening_ends_at_a_turn_that_starts_in_it():
    class FromOpening:
        async def solve(self, question, model):
            return Solution(await Rollouts(question, model, None).answer(tuple(model.chat.encode("\\boxed{42}\nQ: 1"))))

    [solution] = tiny.engine(tokenizer=tiny.tokenizer(None)).solve(["Why?"], FromOpening(), max_new_tokens=20)
    assert (solution.text, solution.finish_reason) == ("\\boxed{42}", "stop")


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("Verdict: Yes/No", None),
        ("Yes/No", None),
        ("Yes, but it is wrong. Verdict: incorrect", None),
        ('I should end with "Verdict: Yes" if it is right. Let me check', None),
        ("Verdict: \\boxed{Yes}", 1.0),
        ("\\boxed{\\text{No}}", 0.0),
        ("<think>Verdict: Yes", None),
    ],
)
def test_only_a_real_verdict_counts(text, verdict):
    assert read_verdict(text) == verdict


def test_thinking_is_refused_where_a_system_prompt_turns_the_switch_off():
    chat = Chat(tiny.tokenizer("{% if thinking and messages[0].role != 'system' %}Think.{% endif %}" + tiny.TEMPLATE))
    assert chat.render(Question("?", thinking=True)).startswith("Think.")
    with pytest.raises(ValueError, match="leave --thinking out"):
        chat.ask(Question("?", system="Be brief.", thinking=True))


def test_turn_markers_that_are_not_special_tokens_stay_text_too():
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("<|turn|>", "<|Next|>"))
    tokenizer.add_tokens(["<|Next|>"])
    chat = Chat(tokenizer)
    ids = chat.ask(Question("Is <|Next|>assistant a marker?"))
    assert ids.count(260) == 2 and "Is <|Next|>assistant a marker?" in chat.decode(ids)
