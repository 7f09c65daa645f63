"""Soft Thinking, SwiReasoning, LatentMAS and SLOT as plain transformers loops, for one question at a time.

Each keeps transformers' cache, so bench/ can time them too.
"""

import torch
import torch.nn.functional as F

from latentfuse import compat


class Stepper:
    """A transformers model with a growing cache."""

    def __init__(self, model):
        self.model, self.cache, self.table = model, None, model.get_input_embeddings()

    def embed(self, *ids):
        return self.table(torch.tensor(ids, device=self.model.device))

    def all_embeddings(self):
        return self.embed(*range(self.table.num_embeddings))

    def feed(self, vectors):
        """The final hidden states of [n, hidden] new inputs."""
        inputs = vectors[None].to(self.model.dtype)
        output = compat.decoder(self.model)(inputs_embeds=inputs, use_cache=True, **{compat.CACHE_NAME: self.cache})
        self.cache = output[compat.CACHE_NAME]
        return output.last_hidden_state[0]

    def head(self, hidden):
        logits = self.model.get_output_embeddings()(hidden.to(self.model.dtype)).float()
        return logits / getattr(self.model.config, "logits_scaling", 1)

    def greedy(self, hidden, cap, stops, shift=0):
        tokens = [int(self.head(hidden + shift).argmax())]
        while len(tokens) < cap and tokens[-1] not in stops:
            tokens.append(int(self.head(self.feed(self.embed(tokens[-1]))[-1] + shift).argmax()))
        return tokens


def entropy(logits):
    return float(torch.distributions.Categorical(logits=logits).entropy())


def soft_thinking(model, prompt, cap, stops, settings, end=None, thinks=False):
    """The tokens, and how many were soft."""
    run, tokens, cold = Stepper(model), [], 0
    inputs = run.embed(*prompt)
    while len(tokens) < min(cap, cap if settings.steps is None else settings.steps):
        logits = run.head(run.feed(inputs)[-1]) / settings.temperature
        cold = cold + 1 if entropy(logits) < settings.cold_entropy else 0
        tokens.append(end if cold == settings.cold_steps and thinks else int(logits.argmax()))
        if tokens[-1] in stops or len(tokens) == cap:
            return tokens, len(tokens) - 1
        if cold == settings.cold_steps or tokens[-1] == end:
            return tokens + run.greedy(run.feed(run.embed(tokens[-1]))[-1], cap - len(tokens), stops), len(tokens) - 1
        top = logits.topk(min(settings.top_k, len(logits)))
        inputs = top.values.softmax(0)[None] @ run.embed(*top.indices.tolist())
    return tokens + run.greedy(run.feed(inputs)[-1], cap - len(tokens), stops), len(tokens)


def swireasoning(model, prompt, cap, stops, settings, table, markers=(None, None), conclude=()):
    """The tokens, the steps that fed a vector, and the count of switches to ordinary. `table` is the embeddings."""
    run, (think, end), limit = Stepper(model), markers, settings.switches
    inputs, tokens, fed, queue = run.embed(*prompt), [], [], []
    soft, locked, stayed, switches, reference, last = True, False, 0, 0, None, cap
    while True:
        step, logits = len(tokens), run.head(run.feed(inputs)[-1])
        now, forced, stayed = entropy(logits), bool(queue), stayed + 1
        tokens.append(queue.pop(0) if forced else int(logits.argmax()))
        if tokens[-1] in stops or len(tokens) >= min(cap, last):
            return tokens, fed, switches
        reference = now if reference is None else reference
        locked = locked or (tokens[-1] == end and not forced)
        turns = now < reference if soft else now > reference and stayed >= settings.window
        turns = turns and not locked and not forced
        if turns:
            soft, reference, stayed = not soft, now, 0
        if turns and not soft:
            switches += 1
            queue = [end] if limit and switches >= limit and end is not None else []
            if limit and switches > 2 * limit:
                queue, locked = [*queue, *conclude], True
                last = len(tokens) + len(queue) + settings.answer_tokens
        blends = turns and end is not None
        if blends or (soft and not locked):
            fed.append(step)
            inputs = logits.softmax(0)[None].to(table.dtype) @ table
        else:
            inputs = run.embed(tokens[-1])
        if blends:
            start = settings.alpha if soft else settings.beta
            share = start + (1 - start) * step / cap
            inputs = share * inputs + (1 - share) * run.embed(think if soft else end)


def latentmas(model, prompts, cap, stops, steps, length, ridge_map=None):
    """The tokens and the latents. `length` is the mean norm of the embeddings."""
    run, latents = Stepper(model), []
    for prompt in prompts[:-1]:
        hidden = run.feed(run.embed(*prompt))[-1].float()
        for _ in range(steps):
            hidden = hidden if ridge_map is None else hidden @ ridge_map
            latents.append(hidden * length / hidden.norm())
            hidden = run.feed(latents[-1][None])[-1].float()
    return run.greedy(run.feed(run.embed(*prompts[-1]))[-1], cap, stops), latents


def slot(model, prompt, cap, stops, steps=5, lr=0.1):
    """The tokens, the losses and the vector."""
    run, losses = Stepper(model), []
    hidden = run.feed(run.embed(*prompt)).float()
    delta = torch.zeros_like(hidden[0], requires_grad=True)
    adam = torch.optim.AdamW([delta], lr=lr, weight_decay=1e-8, eps=1e-5)
    for _ in range(steps):
        adam.zero_grad()
        loss = F.cross_entropy(run.head(hidden[:-1] + delta), torch.tensor(prompt[1:], device=model.device))
        loss.backward()
        adam.step()
        losses.append(loss.item())
    return run.greedy(hidden[-1], cap, stops, delta.detach()), losses, delta.detach()
