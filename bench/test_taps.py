"""What a tap costs: the same call with taps and without, taking turns."""

from functools import partial
from statistics import median

import pytest
import torch
from measure import SMOL, race, random_ids, random_model

from latentfuse import Engine, Tap


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("work", ["decode 1", "decode 16", "prefill", "score"])
def test_taps(figures, device, work):
    def measure():
        model = SMOL["360M"] if device == "cpu" else random_model("Qwen3-8B")
        engine, ids = Engine(model, device=device, speculate=False, kv_tokens=8192), random_ids(128)
        spec, context = engine.checkpoint.decoder.spec, engine.prefill(ids)
        vector, layers = torch.full([spec.hidden], 0.01, device=device), range(len(spec.layers))
        call = {
            "decode 1": partial(engine.generate, [context], 16 if device == "cpu" else 128, stop_ids=[]),
            "decode 16": partial(engine.generate, [context] * 16, 8 if device == "cpu" else 128, stop_ids=[]),
            "prefill": partial(engine.prefill, ids),
            "score": partial(engine.score, context, engine.embed(ids[:72]).view(8, 9, -1)),
        }[work]
        taps = {
            "none": (),
            "add at one layer": Tap.add(len(layers) // 2, vector),
            "read one layer": Tap.read(len(layers) // 2),
            "add at every layer": [Tap.add(layer, vector) for layer in layers],
        }
        # Short calls in many rounds, compared within each round, since a few percent is less than a machine drifts.
        contenders = {name: partial(call, taps=own) for name, own in taps.items()}
        rounds = [race(contenders, rounds=1, warm_up=not number) for number in range(25)]
        extra = {f"{name}, %": 100 * median(it[name] / it["none"] - 1 for it in rounds) for name in list(taps)[1:]}
        return {"ms": 1e3 * median(it["none"] for it in rounds), **extra}

    figures(measure)
