"""Every method and interface on inputs not tuned to, an axis at a time, each beside its floor or a peer.

The weights are random, so no answer stops early, and speculation is off but in its own rows. Layers have their true
shapes. A model that is cut to a share of its layers keeps that share of its vocabulary; the host's work then weighs
that much more.
"""

import gc
import json
import os
import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

import pytest
import torch
from floors import beside_floor
from measure import IDS, SHAPES, random_ids, random_model, random_text, seconds, word_tokenizer

from latentfuse import Engine, Question, Tap, accelerate
from latentfuse.cli import main
from latentfuse.methods import METHODS
from latentfuse_kernels.cpu import instruction_sets

BASE = {"cpu": "SmolLM2-360M-Instruct", "cuda": "Qwen3-8B"}
FAMILIES = ["Llama-3.2-3B-Instruct", "Mistral-7B-Instruct-v0.3", "Qwen2.5-7B-Instruct", "Qwen3-8B", "gemma-3-12b-it"]
FAMILIES += ["SmolLM3-3B", "OLMo-2-1124-7B", "Olmo-3-7B", "Phi-3-mini-4k", "Phi-4-mini", "granite-3.3-8b"]
FAMILIES += [EXPERTS := "Qwen3-30B-A3B", HYBRID := "Qwen3.5-9B"]
CPU_VARIANTS = ["SmolLM2-1.7B-Instruct", *instruction_sets()]
# Of a model's layers: for most rows, for the longest, and for other shapes and dtypes.
SHARES = {"cpu": {"most": 1 / 4, "long": 1 / 8, "other": 1 / 28}, "cuda": {"most": 1, "long": 1 / 4, "other": 1 / 4}}
PROMPT, ANSWER = 64, 16
VARIED = {"temperature": 100.0}  # greedy text from random weights loops, and would keep to the same few experts
EVOLVE = {"rounds": 1, "rollouts": 8, "latents": 8, "night": False}
SETTINGS = {"latentseek": {"steps": 2, "threshold": 0.0}, "self-refine": {"critique_tokens": ANSWER}}
SETTINGS |= {"latentevolve": EVOLVE, "latentevolve-paper": EVOLVE}
PLAIN_START = """import sys, torch, transformers
ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("3 4 5", return_tensors="pt").input_ids.to(sys.argv[2])
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).to(sys.argv[2]).generate(ids, max_new_tokens=1)"""


class Bench:
    """Keeps one model and engine at a time, so rows that share them stand together."""

    def __init__(self, device):
        self.device, self._kept = device, {}

    def model(self, share="most", name=None, dtype="bfloat16"):
        shape, part = SHAPES[name := name or BASE[self.device]], SHARES[self.device][share]
        layers = max(round(part * shape["num_hidden_layers"]), 4 if name == HYBRID else 1)  # both kinds of layer
        vocabulary = max(shape["vocab_size"] * layers // shape["num_hidden_layers"] // 64 * 64, IDS.stop)
        cut = {"num_hidden_layers": layers, "vocab_size": vocabulary, "bos_token_id": None, "eos_token_id": None}
        self._kept.clear()
        gc.collect()
        torch.cuda.empty_cache()
        return random_model(name, self.device, getattr(torch, dtype), **cut)

    def engine(self, *which, **options):
        if (key := (which, *options.items(), os.environ.get("LATENTFUSE_ISA"))) not in self._kept:
            options = {"kv_tokens": 65_536, "speculate": False, "batch_invariant": True} | options
            with TemporaryDirectory() as folder:  # a CPU packs the weights that it reads from files
                model = self.model(*which)
                if self.device == "cpu":
                    model, _ = folder, model.save_pretrained(folder)
                self._kept[key] = Engine(model, device=self.device, tokenizer=word_tokenizer(), **options)
            self._kept[key].checkpoint.ops.spared_rows = 2**31  # sparing the last MLP would flatter so few layers
        return self._kept[key]

    def solve(self, engine, method="cot", prompt=PROMPT, answer=ANSWER, count=1, **settings):
        asked = [Question(random_text(prompt, seed), instruction="", max_new_tokens=answer) for seed in range(count)]
        method = METHODS[method](**SETTINGS.get(method, {}) | settings)
        dtype = engine.dtype if engine.checkpoint.decoder.weights.head.units is None else torch.int8
        return beside_floor(partial(engine.solve, asked, method), self.device, dtype)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench(request):
    return Bench(request.param)


@pytest.mark.parametrize("method", METHODS)
def test_method(figures, bench, method):
    figures(partial(bench.solve, bench.engine(), method))


@pytest.mark.parametrize(
    ("method", "setting", "value"),
    [
        *(("ltpo", setting, value) for setting in ("tokens", "top_k") for value in (1, 64)),
        *(("ltpo-group", "group", value) for value in (2, 64)),
        *(("ltpo-gradient", "tokens", value) for value in (1, 64)),
        *(("self-consistency", setting, value) for setting in ("samples", "top_k") for value in (1, 64)),
        ("soft-thinking", "top_k", 64),
    ],
)
def test_setting(figures, bench, method, setting, value):
    steps = {"steps": 4} if method.startswith("ltpo") else {}
    answer = 1 if steps else ANSWER
    figures(partial(bench.solve, bench.engine(), method, prompt=20, answer=answer, **steps, **{setting: value}))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("cot", {}),
        ("latentmas", {}),
        ("latentmas", {"realign": True}),
        ("slot", {}),
        ("soft-thinking", {"steps": None}),
        ("swireasoning", {}),
        ("swireasoning", {"window": 1}),  # it never rests
    ],
    ids=str,
)
def test_32_questions(figures, bench, method, settings):
    engine = bench.engine()
    bench.solve(engine, method, answer=2, **settings)  # LatentMAS's map is computed once for a model
    figures(partial(bench.solve, engine, method, answer=64, count=32, **settings))


@pytest.mark.parametrize("rows", [1, 2, 4, 6, 9, 16, 32, 64, 512])
def test_step(figures, bench, rows):
    figures(partial(beside_floor, steps_of(bench.engine(), rows), bench.device))


def steps_of(engine, rows):
    context, candidates = engine.prefill(random_ids(128)), engine.embed(random_ids(rows))[None]
    return lambda: [engine.score(context, candidates) for _ in range(4)]


@pytest.mark.parametrize("sequences", [1, 16])
@pytest.mark.parametrize("kind", ["add", "read"])
def test_a_tap_at_every_layer(figures, bench, kind, sequences):
    engine = bench.engine()
    spec, prompts = engine.checkpoint.decoder.spec, [engine.prefill(random_ids(PROMPT))] * sequences
    vector = torch.full([spec.hidden], 0.01, device=bench.device)
    taps = [Tap.add(layer, vector) if kind == "add" else Tap.read(layer) for layer in range(len(spec.layers))]
    figures(partial(beside_floor, partial(engine.generate, prompts, ANSWER, taps=taps), bench.device))


@pytest.fixture
def cpu(bench):
    if bench.device == "cuda":
        pytest.skip("test_gpu.py times this on a GPU")
    return bench


@pytest.mark.parametrize("rows", [1, 4, 16, 64, 512])
def test_int8_step(figures, cpu, rows):
    figures(partial(beside_floor, steps_of(cpu.engine(quantize="int8"), rows), "cpu", torch.int8))


@pytest.mark.parametrize("method", ["cot", "self-consistency", "latentevolve", "ltpo", "ltpo-gradient", "slot"])
def test_int8_method(figures, cpu, method):
    figures(partial(cpu.solve, cpu.engine(quantize="int8"), method))


@pytest.mark.parametrize("text", ["looping", "varied"])
@pytest.mark.parametrize("source", ["n-grams", "small model"])
def test_drafts(figures, cpu, tmp_path, source, text):
    """The floor counts every row that is drafted or checked, so the gap is the cost of choosing and keeping drafts."""
    small = cpu.model()
    del small.model.layers[1:]
    small.config.num_hidden_layers = 1
    small.save_pretrained(tmp_path)
    engine = cpu.engine(quantize="int8", speculate=True, drafter=tmp_path if source == "small model" else None)
    seeds = iter(range(99))

    def work():
        engine.generate([random_ids(20, next(seeds))], 128, **(VARIED if text == "varied" else {}))

    work()  # the policy measures what steps cost
    figures(partial(beside_floor, work, "cpu", torch.int8))


@pytest.mark.parametrize(
    "sizes",
    [{"prompt": 20}, {"prompt": 8000}, {"answer": 4096}, {"count": 1319, "prompt": 12, "answer": 4}],
    ids=["prompt-20", "prompt-8000", "answer-4096", "questions-1319"],
)
def test_length(figures, bench, sizes):
    figures(partial(bench.solve, bench.engine("long"), **sizes))


@pytest.mark.parametrize("method", ["ltpo", "ltpo-gradient", "self-consistency"])
def test_after_a_long_prompt(figures, bench, method):
    figures(partial(bench.solve, bench.engine("long"), method, prompt=8000 if bench.device == "cuda" else 2000))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("variant", [*FAMILIES, "float16", "float32", *CPU_VARIANTS])
def test_variant(figures, bench, monkeypatch, variant, phase):
    if variant in CPU_VARIANTS and bench.device == "cuda":
        pytest.skip("for CPUs")
    if variant in instruction_sets():
        monkeypatch.setenv("LATENTFUSE_ISA", variant)
    which = ("other", variant) if variant in SHAPES else ("long", None, variant if "float" in variant else "bfloat16")
    engine = bench.engine(*which)
    ids = random_ids(2048 if bench.device == "cuda" else 256)
    prompt, tokens = (ids, 1) if phase == "prefill" else (engine.prefill(ids[:64]), 2 * ANSWER)
    decoding, routing = (VARIED, engine.scheduler.runner) if variant == EXPERTS else ({}, None)
    work = partial(engine.generate, [prompt], tokens, **decoding)
    figures(partial(beside_floor, work, bench.device, engine.dtype, routing))


@pytest.mark.parametrize("sequences", [8, 64])
def test_experts_decoding_a_batch(figures, bench, sequences):
    engine = bench.engine("other", EXPERTS)
    prompts = [engine.prefill(random_ids(PROMPT, seed)) for seed in range(sequences)]
    work = partial(engine.generate, prompts, ANSWER, **VARIED)
    figures(partial(beside_floor, work, bench.device, routing=engine.scheduler.runner))


@pytest.mark.parametrize(("call", "length"), [("forward", 20), ("forward", 8000), ("edit", 128), ("generate", 20)])
@torch.no_grad()
def test_accelerate(figures, bench, call, length):
    """Every prompt is new, except that "edit" changes the ninth row from the end, ten times."""
    model, seeds = accelerate(bench.model("long" if length > 128 else "most")), iter(range(99))

    def work():
        ids = torch.tensor([random_ids(length, next(seeds))], device=bench.device)
        if call == "generate":
            return model.generate(ids, max_new_tokens=64, do_sample=True, temperature=100.0, top_k=0)
        vectors = model.get_input_embeddings()(ids)
        for _ in range(10 if call == "edit" else 1):
            vectors[0, -9] += 0.01
            model(inputs_embeds=vectors, logits_to_keep=9)

    model(torch.ones(1, 1, dtype=torch.long, device=bench.device))
    figures(partial(beside_floor, work, bench.device))
    assert not model.acceleration.fallbacks


@pytest.fixture(scope="module")
def folder(bench, tmp_path_factory):
    bench.model("long").save_pretrained(folder := tmp_path_factory.mktemp("model"))
    word_tokenizer().save_pretrained(folder)
    return folder


def command(bench, folder, output, count):
    rows = (json.dumps({"question": random_text(12, seed), "answer": seed}) for seed in range(count))
    output.mkdir()
    (questions := output / "questions.jsonl").write_text("\n".join(rows))
    options = {"model": folder, "device": bench.device, "dataset": questions, "output-dir": output / "run"}
    options |= {"method": "cot", "instruction": "Why", "max-new-tokens": 4, "kv-tokens": 65_536}
    return ["run", "--no-speculate", *(f"--{name}={value}" for name, value in options.items())]


@pytest.mark.parametrize("count", [1, 1319])
def test_command_line(figures, bench, folder, tmp_path, count):
    """A warm start: all of `latentfuse run`, loading included, in a process that has made its imports."""
    outputs = (tmp_path / str(n) for n in range(99))

    def work():
        assert main(command(bench, folder, next(outputs), count)) == 0

    figures(partial(beside_floor, work, bench.device))


def test_cold_start(figures, bench, folder, tmp_path):
    """A new process, with the weights out of the page cache, until its first answer. Triton's cache stays."""

    def cold(*words):
        for path in folder.glob("*.safetensors"):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return 1e3 * seconds(partial(subprocess.run, [sys.executable, *words], capture_output=True, check=True))

    def measure():
        ours = cold("-m", "latentfuse", *command(bench, folder, tmp_path / "cold", 1))
        theirs = cold("-c", PLAIN_START, folder, bench.device)
        return {"gap": ours / theirs, "ms": ours, "floor ms": theirs, "peer": "transformers"}

    figures(measure)
