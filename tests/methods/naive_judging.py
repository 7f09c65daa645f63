"""The judge, and answers from an opening, as plain transformers calls with no cache."""

from functools import cache

import tiny
import torch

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
    return yes_share(review(question, answer, criterion))


def follow_up(question, answer, criterion):
    chat = template(question.prompt, "<pad>", f"{criterion} Reply Yes or No.")
    return yes_share(spliced(chat, [token for token in answer if token != 2]))


def yes_share(ids):
    chances = tiny.forward(MODEL, ids)[0][-1].softmax(0)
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


def start(base, episodes, weave, neighbours):
    """The latents that a day starts from, and the nearest of `episodes`, which are (base, refined) pairs."""
    cosines = torch.tensor([torch.cosine_similarity(base[0], other[0], 0) for other, _ in episodes])
    nearest = cosines.topk(min(neighbours, len(episodes)))
    latents = weave(base)
    for share, index in zip(nearest.values.softmax(0), nearest.indices, strict=True):
        latents = latents + share * (episodes[index][1] - weave(episodes[index][0]))
    return latents, nearest


def text(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)
