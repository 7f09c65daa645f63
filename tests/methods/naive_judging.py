"""The judge, and answers from an opening, as plain transformers calls with no cache."""

from functools import cache

import tiny

MODEL, TOKENIZER = tiny.model(), tiny.tokenizer()
HEAD = MODEL.lm_head.weight


@cache
def shared_engine():
    return tiny.engine()


def template(*contents):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def spliced(ids, *replies):
    """Each <pad> replaced by a reply's ids, since random bytes do not survive a trip through text."""
    replies = iter(replies)
    return [token for it in ids for token in (next(replies) if it == 0 else [it])]


def review(question, answer, criterion, request="Reply Yes or No."):
    text = f"Review this response.\n\nQuestion:\n{question.prompt}\n\nResponse:\n<pad>\n\n{criterion} {request}"
    return spliced(template(text), [token for token in answer if token >= len(tiny.SPECIAL)])


def score(question, answer, criterion):
    chances = tiny.forward(MODEL, review(question, answer, criterion))[0][-1].softmax(0)
    yes, no = (chances[TOKENIZER.convert_tokens_to_ids(list(letters))].sum() for letters in ("Yy", "Nn"))
    return float(yes / (yes + no))


def answer(question, opening):
    opening = list(opening)
    if 2 in opening:
        return opening[: opening.index(2) + 1]
    return opening + tiny.greedy(MODEL, template(question.prompt) + opening, question.max_new_tokens - len(opening))


def states(question, tokens):
    """The final hidden states that predict `tokens` as the answer."""
    return tiny.forward(MODEL, template(question.prompt) + tokens[:-1])[1][-len(tokens) :]


def text(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)
