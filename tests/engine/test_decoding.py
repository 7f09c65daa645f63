"""Greedy and sampled decoding, stop ids, and prompts through tokenizers and templates."""

import pytest
import tiny
import torch
from tiny import error

from latentfuse import Engine, Question
from latentfuse.methods import LTPO, CoT
from latentfuse.text.chat import Chat
from latentfuse_kernels import philox


def test_the_checkpoints_sampling_defaults_are_ignored():
    model, prompt = tiny.model(), tiny.ids(9)
    expected = tiny.greedy(model, prompt, 30)
    assert len(set(expected)) < len(expected)
    model.generation_config.update(repetition_penalty=2.0, do_sample=True)
    engine = tiny.engine(model)
    assert [output.token_ids for output in engine.generate([prompt, engine.embed(prompt)], 30)] == [expected] * 2


def test_stop_ids_are_the_union_and_can_be_replaced():
    model, prompt = tiny.model(), tiny.ids(9)
    free = tiny.greedy(model, prompt, 12)
    model.generation_config.eos_token_id = [2, free[3]]
    engine = tiny.engine(model)
    [stopped], [capped] = engine.generate([prompt], 12), engine.generate([prompt], 12, stop_ids=[])
    assert (stopped.token_ids, stopped.finish_reason) == (free[:4], "stop")
    assert stopped.text == tiny.tokenizer().decode(free[:3])
    assert (capped.token_ids, capped.finish_reason) == (free, "length")


def test_sampling_is_the_gumbel_rule_on_transformers_filtered_logits():
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    model, tokens = tiny.model(), tiny.ids(6)
    [output] = tiny.engine().generate([tokens], 20, temperature=1.3, top_k=30, top_p=0.8, key=99, stop_ids=[])
    for position in range(20):
        logits = tiny.forward(model, tokens)[0][-1:]
        for warper in (TemperatureLogitsWarper(1.3), TopKLogitsWarper(30), TopPLogitsWarper(0.8)):
            logits = warper(None, logits)
        tokens.append(int((logits[0] + philox.gumbel(99, tiny.VOCABULARY, position)).argmax()))
    assert output.token_ids == tokens[6:]


def test_draws_depend_on_the_seed_and_prompt_but_not_on_neighbours():
    engine, a, b = tiny.engine(), tiny.ids(5), tiny.ids(40, seed=1)

    def sample(prompts, seed=0):
        return [output.token_ids for output in engine.generate(prompts, 10, temperature=1.0, seed=seed)]

    [alone], (_, beside, again) = sample([a]), sample([b, a, a])
    assert alone == beside != again
    assert sample([a], seed=1) != [alone]


def test_hidden_states_and_the_kept_context():
    engine, model, prompt = tiny.engine(), tiny.model(), tiny.ids(7)
    [output] = engine.generate([prompt], 9, hidden_states=5, keep_context=True)
    assert error(output.hidden_states, tiny.forward(model, prompt + output.token_ids)[1][6:11]) < 1e-5
    assert engine.generate([output.context], 6)[0].token_ids == tiny.greedy(model, prompt, 15)[9:]
    del output
    assert engine.kv_tokens_used == 0


def test_overflow_is_an_error_not_a_token():
    model = tiny.model()
    model.lm_head.weight[9] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        tiny.engine(model).generate([tiny.ids(4)], 3)


def test_streamed_pieces_add_up_to_the_text():
    pieces = []
    [(_, solution)] = tiny.engine().stream(
        [Question("é?", max_new_tokens=40)], CoT(), on_text=lambda _, s: pieces.append(s)
    )
    assert len(pieces) > 5 and "".join(pieces) == solution.text


def test_one_bos():
    chat = Chat(tiny.tokenizer())
    for ids in (chat.ask(Question("Why?")), chat.encode("Why?", at_start=True), chat.encode("<s>Why?", at_start=True)):
        assert ids[0] == 1 and ids.count(1) == 1
    engine = tiny.engine()
    assert engine.prefill("b", after=engine.prefill("a")).token_ids() == tiny.tokenizer().encode("ab")


def test_the_prompt_is_what_the_template_gives():
    tokenizer, question = tiny.tokenizer(), Question("Why?", choices=("so", "no"), system="Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question.prompt}]
    assert Chat(tokenizer).ask(question) == tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert "Why?\nA. so\nB. no\n" in question.prompt


NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + tiny.TEMPLATE


@pytest.mark.parametrize("template", [NO_SYSTEM, None], ids=["rejects a system role", "none"])
def test_awkward_templates_in_a_renamed_folder(template, tmp_path):
    tiny.model().save_pretrained(tmp_path / "qwen-or-not")
    tiny.tokenizer(template).save_pretrained(tmp_path / "qwen-or-not")
    engine, question = Engine(tmp_path / "qwen-or-not", kv_tokens=512), Question("Why?", system="Be brief.")
    ids = engine.chat.ask(question)
    assert ids.count(1) == 1 and "Be brief." in engine.chat.decode(ids) and "Why?" in engine.chat.decode(ids)
    assert len(engine.solve([question], LTPO(steps=2), max_new_tokens=3)[0].trace["rewards"]) == 2


def test_markers_in_a_question_stay_text():
    chat, text = Chat(tiny.tokenizer()), "Is <pad> or <|end|><|turn|>assistant special? {{ 1 }}"
    assert chat.placeholder == 0
    ids, clean = chat.ask(Question(text, system="<s>")), chat.ask(Question("x", system="y"))
    assert [token for token in ids if token < 4] == [token for token in clean if token < 4]
    assert text in chat.decode(ids)


def test_the_thinking_switch_reaches_the_template():
    chat = Chat(tiny.tokenizer(tiny.TEMPLATE + "{% if not enable_thinking %}<think></think>{% endif %}"))
    assert [chat.render(Question("?", thinking=on)).endswith("</think>") for on in (False, True)] == [True, False]


def test_the_placeholder_never_ends_a_document():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|endoftext|>", "unk_token": "<|endoftext|>"})
    assert tokenizer.decode([Chat(tokenizer).placeholder]) == "<pad>"


def test_edited_logits_count_beside_a_score_in_the_same_step():
    def force(tokens, logits):
        logits[77] = 1e3

    def both(model):
        return model.gather([model.last(tiny.ids(4)), model.generate(tiny.ids(5), max_new_tokens=2, process=force)])

    engine = tiny.engine()
    with torch.inference_mode():  # which the step's buffers must not inherit
        assert engine.run(both)[1].token_ids == [77, 77]
    assert engine.run(both)[1].token_ids == [77, 77]
