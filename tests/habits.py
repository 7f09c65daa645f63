"""Loops in the styles of published latent-reasoning code. They know only transformers, and bench/ times them too."""

from contextlib import ExitStack

import torch
import torch.nn.functional as F
from transformers import DynamicCache

from latentfuse import compat
from latentfuse.compat import CACHE_NAME, cached_layer, layer_stream


def layers_of(model, cache):
    return [cached_layer(cache, index) for index in range(len(compat.decoder(model).layers))]


def greedy(count):
    return {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}


def with_stream(output, stream):
    """A layer's output with other hidden states."""
    return (stream, *output[1:]) if isinstance(output, tuple) else stream


@torch.no_grad()
def own_cache(model, ids, thoughts, answer):
    """As Coconut: hidden states are fed back on a cache that the loop rebuilds, forks, crops and edits."""
    wanted = {"output_hidden_states": True, "use_cache": True, "logits_to_keep": 1}
    output = model(ids, **wanted, **{CACHE_NAME: DynamicCache()})
    for _ in range(thoughts):
        cache, end = DynamicCache(), output[CACHE_NAME].get_seq_length()
        for index, (keys, values) in enumerate(layers_of(model, output[CACHE_NAME])):
            cache.update(keys[:, :, :end], values[:, :, :end], index)
        output = model(inputs_embeds=output.hidden_states[-1][:, -1:], **wanted, **{CACHE_NAME: cache})
    # It looks one token ahead in two ways, keeps the surer one's row, and takes the look back.
    cache.batch_repeat_interleave(2)
    openings = output.logits[0, -1].topk(2).indices[:, None]
    sureness = model(openings, **{CACHE_NAME: cache}).logits[:, -1].float().log_softmax(-1).amax(-1)
    cache.batch_select_indices(best := sureness.argmax()[None])
    cache.crop(-1)
    for _, values in layers_of(model, cache):
        values[:, :, -thoughts:] *= 0.5
    known = torch.cat([F.pad(ids, (0, thoughts)), openings[best]], 1)
    text = model.generate(known, attention_mask=torch.ones_like(known), **{CACHE_NAME: cache}, **greedy(answer))
    return text, sureness, layers_of(model, cache)


@torch.no_grad()
def padded_agents(model, turns, thoughts, answer):
    """As LatentMAS: each of `turns`, a left-padded batch with its mask, joins one cache and is followed by thoughts."""
    cache, mask, states = DynamicCache(), turns[0][1][:, :0], []
    size = model.get_input_embeddings().weight[:256].float().norm(dim=1).mean()
    for ids, new in turns[:-1]:
        inputs = {"input_ids": ids}
        for _ in range(1 + thoughts):
            mask = torch.cat([mask, new], 1)
            places = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]}
            output = model(**inputs, **places, **{CACHE_NAME: cache}, output_hidden_states=True, logits_to_keep=1)
            states.append(state := output.hidden_states[-1][:, -1:])
            inputs, new = {"inputs_embeds": (F.normalize(state.float(), dim=-1) * size).to(state.dtype)}, new[:, -1:]
    ids, mask = F.pad(turns[-1][0], (mask.shape[1], 0)), torch.cat([mask, turns[-1][1]], 1)
    return model.generate(ids, attention_mask=mask, **{CACHE_NAME: cache}, **greedy(answer)), states


@torch.no_grad()
def soft_steps(model, ids, mask, lengths):
    """As Soft Thinking: each input is the mean embedding of the likeliest tokens, and row i ends after `lengths[i]`."""
    table, rows = model.get_input_embeddings(), torch.arange(len(ids), device=ids.device)
    inputs, cache, chosen = table(ids), DynamicCache(), []
    for step in range(1, max(lengths) + 1):
        places = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]}
        logits = model(inputs_embeds=inputs, **places, **{CACHE_NAME: cache}, logits_to_keep=1).logits[:, -1]
        values, tokens = logits.float().topk(10)
        chosen.append((tokens[:, 0], values))
        inputs = (values.softmax(-1)[:, None] @ table(tokens).float()).to(logits.dtype)
        mask = F.pad(mask, (0, 1), value=1)
        if step in lengths:
            [kept] = (rows.new_tensor(lengths)[rows] > step).nonzero(as_tuple=True)
            cache.batch_select_indices(kept)
            inputs, mask, rows = inputs[kept], mask[kept], rows[kept]
    return chosen


@torch.no_grad()
def steering(model, ids, answer):
    """Hooks push one layer's output along a direction, read other places, and ban a token."""
    decoder, seen = compat.decoder(model), []
    direction, middle = model.get_input_embeddings()(ids[0, -1]), decoder.layers[(len(decoder.layers) - 1) // 2]

    def push(module, args, output):
        return with_stream(output, layer_stream(output) + direction)

    def read(module, args, output=None):
        seen.append((args[0] if output is None else output)[:, -1].clone())

    def ban(module, args, logits):
        logits[..., 5] = -1e4

    with ExitStack() as hooks:
        hooks.enter_context(middle.register_forward_hook(push))
        hooks.enter_context(decoder.layers[-1].register_forward_pre_hook(read))
        hooks.enter_context(decoder.norm.register_forward_hook(read))
        hooks.enter_context(model.lm_head.register_forward_hook(ban))
        return model.generate(ids, **greedy(answer)), seen


def fitted(model, vector, steps, loss):
    optimiser = torch.optim.Adam([vector], lr=0.01, eps=1e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
    return vector.detach(), vector.grad


def slot(model, ids, steps, answer):
    """As SLOT: a hook adds a vector to what the LM head reads. It is fitted to the prompt, and kept for the answer."""
    vector = torch.zeros(model.lm_head.in_features, device=ids.device, requires_grad=True)
    with model.lm_head.register_forward_pre_hook(lambda module, args: args[0] + vector.to(args[0].dtype)):
        return fitted(model, vector, steps, lambda: model(ids, labels=ids).loss), model.generate(ids, **greedy(answer))


def unsureness(logits):
    return logits.float().log_softmax(-1).topk(10).values.mean()


def latent_gradient(model, ids, count, steps):
    """As LTPO with autograd: `count` rows near the prompt's end are trained, and the whole prompt is run each time."""
    prompt, span = model.get_input_embeddings()(ids), slice(-count - 5, -5)
    latents = prompt[0, span].float().clone().requires_grad_()

    def loss():
        inputs = prompt.clone()
        inputs[0, span] = latents
        return unsureness(model(inputs_embeds=inputs).logits[0, span])

    return fitted(model, latents, steps, loss)


def hook_gradient(model, ids, count, steps):
    """A vector that a hook adds to the middle layer's output, at the last `count` positions, is trained."""
    layers = compat.decoder(model).layers
    vector = torch.zeros(model.lm_head.in_features, device=ids.device, requires_grad=True)

    def push(module, args, output):
        stream = layer_stream(output).clone()
        stream[:, -count:] += vector.to(stream.dtype)
        return with_stream(output, stream)

    with layers[(len(layers) - 1) // 2].register_forward_hook(push):
        return fitted(model, vector, steps, lambda: unsureness(model(ids).logits[0, -min(count, 8) :]))


def until_strings(model, tokenizer, ids, strings, answer):
    """As an evaluation harness ends a few-shot answer."""
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, stop_strings=strings, tokenizer=tokenizer, **greedy(answer))
