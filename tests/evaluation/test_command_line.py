import json
import subprocess
import sys
from pathlib import Path

import pytest

from latentfuse import Engine
from latentfuse.cli import main
from latentfuse.methods import LTPO
from latentfuse.options import build_methods

MISTAKES = [
    ("rnu", "did you mean run"),
    ("run --max-tokens 5", "did you mean --max-new-tokens"),
    ("run --limit ten", "--limit: 'ten' is not a whole number"),
    ("run --limit 0", "--limit is 0"),
    ("run --dtype bfloat", "did you mean bfloat16"),
    ("run --device gpu", "--device is 'gpu'"),
    ("run --method cot,ltop", "did you mean ltpo"),
    ("run --method nowhere:Class", "cannot import"),
    ("run --set step=3", "did you mean steps"),
    ("run --set steps", "has no value"),
    ("run --set steps=2.5", "not a whole number"),
    ("run --set sigma=-1", "sigma must be above 0"),
    ("run --set cot.steps=3", "not a setting of cot"),
    ("run --set ltpo-group.steps=3", "not a method of this run"),
    ("run --method ltpo,self-consistency --set top_k=5", "ltpo.top_k"),
    ("run --method ltpo,ltpo-group --set lr=0.1", "ltpo-group.lr"),
    ("run --dataset missing.csv", "there is no file"),
    ("run --config missing.toml", "missing.toml"),
    ("run --workers 2 --profile", "--profile follows one engine"),
    ("solve --set steps=1 lr=1", "the question is empty"),
    ("solve Why? --method cot,ltpo", "takes one method"),
    ("report .", "holds no run"),
    ("report . --format word", "invalid choice"),
    ("run --temperature -1", "--temperature is -1.0"),
    ("run --temperature nan", "a finite number"),
    ("run --top-p 0.9", "with a --temperature above 0"),
    ("run --temperature 1 --min-p 2", "at most 1"),
    ("run --stop=", "--stop is empty"),
    (r"run --stop \n\n", "for a line break"),
    ("run --thinking-budget 512", "below --max-new-tokens"),
    ("run --shots 2", "with --examples"),
    ("run --examples missing.csv", "there is no file"),
    ("run --level-column levl", "no column 'levl'"),
    ("sweep --dev 2", "needs a grid"),
    ("sweep --grid steps=1,2", "needs --dev"),
    ("sweep --dev 2 --grid lr=1,2 --baseline cot,ltpo", "one method"),
    ("sweep --dev 8 --grid steps=1,2", "leaves none of the 8"),
    ("sweep --dev 2 --grid steps", "lacks a value"),
    ("sweep --dev 2 --grid step=1,2", "--grid step=1: step is not a setting"),
    ("sweep --dev 2 --grid steps=1,x", "--grid ltpo.steps=x: 'x' is not a whole number"),
    ("sweep --dev 2 --grid sigma=1,-1", "sigma must be above 0"),
    ("sweep --dev 2 --grid steps=1 --grid steps=2", "steps twice"),
    ("sweep --dev 2 --grid steps=1,2 --set steps=3", "both --grid and --set"),
    (
        "sweep --dev 2 " + " ".join(f"--grid {key}=1,2,3,4,5,6,7" for key in ("steps", "lr", "sigma")),
        "has 343 settings",
    ),
]


@pytest.mark.parametrize(("command", "message"), MISTAKES)
def test_a_mistake_is_named(command, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) != 0
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_help_and_mistakes_import_nothing_heavy(tmp_path):
    commands = [command.split() for command, _ in MISTAKES] + [["methods"], ["run", "--help"]]
    script = (
        "import atexit, sys\nfrom latentfuse.cli import main\n"
        "heavy = {'torch', 'transformers', 'sympy', 'ray', 'datasets', 'matplotlib'}\n"
        "atexit.register(lambda: print(heavy & set(sys.modules)))\n"
        f"for command in {commands}: main(command)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "--max-new-tokens N" in done.stdout
    assert done.stdout.endswith("set()\n")


def test_set_goes_to_each_method_that_has_the_key():
    methods = build_methods("cot, ltpo,ltpo-group", ["ltpo.steps=1", "steps=2", "group=4", "top-k=3"])
    assert methods["ltpo"] == LTPO(steps=1, top_k=3)
    assert (methods["ltpo-group"].steps, methods["ltpo-group"].group) == (2, 4)


def test_set_reads_by_the_fields_type(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    assignments = ["needed=1", "flag=false", "name=007", "sizes=1,2", "limit=none"]
    [method] = build_methods("own_methods:Typed", assignments).values()
    assert vars(method) == {"needed": 1, "flag": False, "name": "007", "sizes": (1, 2), "limit": None}
    with pytest.raises(ValueError, match=r"needed.*--set"):
        build_methods("own_methods:Typed", [])


def test_a_dry_run_shows_the_prompt_and_the_settings_from_a_file(tiny_checkpoint, tmp_path, capsys, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.chdir(tmp_path)
    Path("quiz.csv").write_text("question\nWhat is [b]{x}[/b]?\n")
    Path("run.toml").write_text(
        'dataset = "quiz.csv"\nmethod = ["cot", "ltpo"]\nseed = 3\nmax_new_tokens = 9\nspeculate = false\n'
        'instruction = "100% sure?"\n[set]\nsteps = 2\nltpo.lr = 0.5\n'
    )
    words = ["run", "--config", "run.toml", "--model", str(tiny_checkpoint), "--system", "Be brief.", "--dry-run"]
    assert main([*words, "--seed", "4", "--set", "steps=7"]) == 0
    out = capsys.readouterr().out
    settings, _ = json.JSONDecoder().raw_decode(out)
    assert (settings["seed"], settings["max_new_tokens"], settings["speculate"]) == (4, 9, False)
    assert (settings["methods"]["ltpo"]["steps"], settings["methods"]["ltpo"]["lr"]) == (7, 0.5)
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is [b]{x}[/b]?\n\n100% sure?"},
    ]
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint)
    assert out.endswith(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True) + "\n")
    assert not Path("runs").exists()

    Path("run.toml").write_text("limt = 3")
    assert main(words) == 2
    assert "run.toml: unknown option --limt; did you mean --limit?" in capsys.readouterr().err


def test_the_default_folder_follows_the_settings(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["run", "--model", str(tiny_checkpoint), "--kv-tokens", "4096", "--limit", "1", "--max-new-tokens", "2"]
    assert main(words) == main([*words, "--concurrency", "1"]) == main([*words, "--set", "steps=1"]) == 0
    assert sorted(path.parent.name for path in tmp_path.glob("runs/*/*/samples.jsonl")) == [
        "cot",
        "cot",
        "ltpo",
        "ltpo",
    ]


def test_solve_prints_the_engines_answer(tiny_checkpoint, capsys):
    words = ["--model", str(tiny_checkpoint), "--kv-tokens", "4096", "--max-new-tokens", "12", "--set", "steps=2"]
    assert main(["solve", *words, "If x=2, what is 2x?"]) == 0
    engine = Engine(tiny_checkpoint, kv_tokens=4096, batch_invariant=True)
    [solution] = engine.solve("If x=2, what is 2x?", LTPO(steps=2), max_new_tokens=12)
    assert capsys.readouterr().out == solution.text + "\n"


def test_check_passes_and_notices_a_wrong_engine(tiny_checkpoint, capsys, monkeypatch):
    words = ["check", "--model", str(tiny_checkpoint), "--kv-tokens", "4096"]
    assert main(words) == 0
    assert capsys.readouterr().out.startswith("ok")

    prefill = Engine.prefill
    monkeypatch.setattr(Engine, "prefill", lambda self, ids, **options: prefill(self, ids[::-1], **options))
    assert main(words) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_key_with_one_meaning_goes_to_each_method_that_is_not_given_its_own():
    methods = build_methods("ltpo,latentseek,self-consistency", ["steps=3", "top_k=5", "self-consistency.top_k=40"])
    assert [methods[name].steps for name in ("ltpo", "latentseek")] == [3, 3]
    assert [methods[name].top_k for name in ("ltpo", "self-consistency")] == [5, 40]
