"""What a study needs from `run` and `sweep`: equal conditions, counts, more questions, latents, and tuning."""

import json
from pathlib import Path

import pytest
import tiny
import torch

from latentfuse import Engine
from latentfuse.cli import main
from latentfuse.evaluation import load_examples, load_latents, load_questions
from latentfuse.grid import build_grid
from latentfuse.methods import LTPO, CoT, LTPOGroup
from latentfuse.question import CHOICE_INSTRUCTION, OPEN_INSTRUCTION


@pytest.fixture(scope="module")
def engine(tiny_checkpoint):
    return Engine(tiny_checkpoint, "float32", "cpu", kv_tokens=8192)


@pytest.fixture
def loads(monkeypatch):
    """An entry for each engine that is made."""
    made, real = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *args, **options: made.append(real(*args, **options)))
    return made


def quiz(path, count, start=0):
    path.write_text("question,answer\n" + "".join(f"What is {n}?,{n}\n" for n in range(start, start + count)))
    return path


def test_options_reach_the_answers_and_guard_the_folder(run, engine, tmp_path, capsys):
    examples = quiz(tmp_path / "solved.csv", 3)
    words = ["--method", "cot,self-consistency", "--set", "samples=3", "--limit", 2, "--max-new-tokens", 20]
    words += ["--top-k", 30, "--top-p", 0.9, "--min-p", 0.01, "--stop", "e", "--stop", "a,b", "--examples", examples]
    assert run(*words, "--shots", 2, "--temperature", 1.5) == 0
    how = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "stop": ["e", "a,b"], "max_new_tokens": 20}
    solutions = engine.solve(load_questions(limit=2), CoT(), examples=load_examples(examples, 2), **how)
    stored = [(it["response"], it["flops"], it["forward_positions"]) for it in run.records("cot")]
    assert stored == [(it.text, it.compute.flops, it.compute.forward_positions) for it in solutions]
    for record in run.records("self-consistency"):
        assert [it["answer"] for it in record["samples"]] == record["trace"]["answers"]
        assert record["response"] in [it["response"] for it in record["samples"]]
    assert "At equal compute" in capsys.readouterr().out

    assert run(*words, "--shots", 3, "--temperature", 1.5) == 2
    assert "examples was '4 turns" in capsys.readouterr().err
    assert run(*words, "--shots", 2, "--temperature", 1, "--method", "self-consistency") == 2  # though it has its own
    assert "temperature was 1.5 and is now 1.0" in capsys.readouterr().err


def test_examples_do_as_the_instruction_says(tmp_path):
    rows = [
        {"question": "Two and two?", "answer": "It is 2+2=<<2+2=4>>4.\n#### 4"},
        {"question": "Half?", "answer": "1/2", "solution": r"So \boxed{1/2}."},
        {"question": "Pick.", "choices": ["x", "y"], "answer": "B"},
    ]
    (path := tmp_path / "solved.jsonl").write_text("\n".join(map(json.dumps, rows)))
    turns = load_examples(path)
    assert [text for role, text in turns if role == "assistant"] == [
        "It is 2+2=4.\n\nThe final answer is \\boxed{4}.",
        r"So \boxed{1/2}.",
        r"The final answer is \boxed{B}.",
    ]
    assert (turns[0][1], turns[4][1]) == (
        f"Two and two?\n\n{OPEN_INSTRUCTION}",
        f"Pick.\nA. x\nB. y\n\n{CHOICE_INSTRUCTION}",
    )
    assert [text for _, text in load_examples(path, instruction="")][1::2] == [
        rows[0]["answer"],
        r"So \boxed{1/2}.",
        "B",
    ]


def test_bad_examples_are_refused(run, tmp_path, capsys):
    (bare := tmp_path / "bare.csv").write_text("question,answer,solution\nOne?,1,\nTwo?,#DIV/0!,Count them.\n")
    questions = quiz(tmp_path / "quiz.csv", 70)
    for words, message in (
        (["--examples", bare], "line 3: the example has no answer"),
        (["--examples", bare, "--shots", 3], "holds 2 examples"),
        (["--examples", questions], "say how many to use with --shots"),
        (["--examples", questions, "--shots", 2, "--dataset", questions], "question '0' is one of the examples"),
        (["--examples", questions, "--shots", 60], "fewer --shots"),
    ):
        assert run(*words) == 2
        assert message in capsys.readouterr().err


def test_a_conversation_is_asked_whole(run, tmp_path):
    turns = [("system", "Be brief."), ("user", "Take 2."), ("assistant", "Yes."), ("user", "Double it.")]
    messages = [{"role": role, "content": text} for role, text in turns]
    (path := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages, "answer": 4}))
    assert run("--method", "cot", "--dataset", path, "--instruction", "") == 0
    [record], tokenizer = run.records("cot"), tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert record["response"] == tokenizer.decode(tiny.greedy(tiny.model(), prompt, 6), skip_special_tokens=True)
    assert (record["question"], record["history"]) == ("Double it.", list(map(list, turns[:3])))
    path.write_text(path.read_text().replace("Take 2", "Take 3"))
    assert run("--method", "cot", "--dataset", path, "--instruction", "") == 2


def test_subjects_and_levels_come_from_columns_or_from_files(tmp_path):
    (tmp_path / "art.csv").write_text("question,answer,Difficulty,kind\nA?,1,2.0,x\nB?,2,,y\n")
    (tmp_path / "mixed.csv").write_text("question,answer,category,kind\nC?,1,Law,X\n")
    assert [(it.subject, it.level) for it in load_questions(tmp_path)] == [("art", "2"), ("art", None), ("Law", None)]
    assert [it.subject for it in load_questions(tmp_path, subject_column="kind")] == ["x", "y", "x"]
    assert {it.subject for it in load_questions(tmp_path, subject_column="")} == {None}


def test_a_higher_limit_computes_only_the_new_questions(run, unbroken, tmp_path, capsys):
    assert run("--limit", 3) == 0
    before = run.samples.read_bytes()
    assert run("--limit", 5, "--kv-tokens", 2**31) != 0  # a model that does not load leaves the folder as it was
    assert run("--limit", 3) == run("--limit", 5) == run() == 0
    assert run.samples.read_bytes().startswith(before) and run.untimed() == unbroken
    assert "Warning" not in capsys.readouterr().out
    assert run("--dataset", quiz(tmp_path / "other.csv", 9)) == 2


def test_several_data_sets_share_one_model_and_keep_their_places(run, tmp_path, loads, capsys):
    a, b, c = (quiz(tmp_path / f"{name}.csv", 2, start) for start, name in enumerate("abc"))
    assert run("--method", "cot", "--dataset", a) == run("--method", "cot", "--dataset", f"{a},{b},{c}") == 0
    assert [run.records(path)[0]["question"] for path in ("cot", "b/cot", "c/cot")] == [f"What is {n}?" for n in "012"]
    out = capsys.readouterr().out
    assert "Accuracy by benchmark" in out and "Warning" not in out
    assert run("--method", "cot", "--dataset", c) == main(["grade", str(run.folder)]) == 0
    assert len(loads) == 2 and "c: cot" in capsys.readouterr().out
    assert run("--dataset", f"{a},{tmp_path}/x/a.csv") == run("--dataset", f"{a},missing.csv") == 2


def test_saved_latents_are_the_solution_s(run, engine, capsys):
    words = ["--method", "cot,ltpo", "--set", "steps=2", "tokens=3", "--save-latents"]
    assert run(*words, "--limit", 2) == 0
    solutions = engine.solve(load_questions(limit=2), LTPO(steps=2, tokens=3), max_new_tokens=6, keep_latents=True)
    loaded = load_latents(run.folder / "ltpo")
    torch.testing.assert_close(list(loaded.values()), [it.latents for it in solutions], rtol=0, atol=0)
    shown = run.records("ltpo")[1]["latents"]
    assert shown["start"]["nearest"][0][0] == ["_", 1.0]
    assert shown["inputs"]["lens"][2][0][0] == engine.logit_lens(loaded["1"]["inputs"])[2][0][0]
    for folder, ids, message in (
        ("cot", None, "holds no latents"),
        ("ltpo", "7", "the id '7'"),
        ("", None, "method's"),
    ):
        with pytest.raises(ValueError, match=message):
            load_latents(run.folder / folder, ids)
    assert "have no latents" not in capsys.readouterr().err
    assert run(*words[:-1], "--limit", 3) == run(*words, "--limit", 3) == 0
    assert "have no latents" in capsys.readouterr().err


def test_a_grid_gives_each_method_the_product_of_its_own_keys():
    grid = build_grid(
        "cot,ltpo,ltpo-group", ["ltpo-group.steps=7"], ["steps=1,2", "ltpo.lr=0.1,0.10,1", "group=[2, 4]"]
    )
    assert grid["cot"] == {"": CoT()}
    assert list(grid["ltpo"].values()) == [LTPO(steps=steps, lr=lr) for steps in (1, 2) for lr in (0.1, 1)]
    assert grid["ltpo-group"] == {f"group={size}": LTPOGroup(steps=7, group=size) for size in (2, 4)}


def sweep(run, *words):
    method = ["--method", "own_methods:Parrot", "--dataset", quiz(run.folder.with_name("quiz.csv"), 6), "--dev", 3]
    return ["sweep", *run.words(*method, *words)[1:]]


def test_a_sweep_tunes_on_the_first_questions_and_reports_the_rest(run, loads, capsys):
    """Parrot is right below `until`, so on the first three questions 3 and 5 tie, and the cheaper one wins."""
    words = sweep(run, "--grid", "until=1,5,3", "--limit", 5)
    assert main(words) == 0
    out, err = capsys.readouterr()
    assert [(it["id"], it["correct"]) for it in run.records("own_methods.Parrot")] == [("3", False), ("4", False)]
    assert [it["id"] for it in run.records("cot")] == ["3", "4"]
    assert [it["correct"] for it in run.records("tuning/own_methods.Parrot,until=1")] == [True, False, False]
    assert "until=3, the best of 3 settings on 3 other questions" in " ".join(out.split()) and "until=5" not in out
    assert "until=5" in err

    assert main(words) == main(["report", str(run.folder)]) == 0
    assert len(loads) == 1 and "until=5" not in capsys.readouterr().out
    assert main([*words, "--limit", "6"]) == 0
    assert len(run.records("cot")) == 3
    assert main([*words, "--dev", "2"]) == 2 and len(loads) == 2
    assert main(sweep(run, "--grid", "until=1,5,3,0")) == 0
    assert "the best of 4 settings" in " ".join(capsys.readouterr().out.split())
    assert main(sweep(run, "--grid", "until=1,5")) == 2
    assert "To test the new choice here, move" in capsys.readouterr().err


def test_a_sweep_chooses_nothing_while_a_question_fails_and_resumes_on_workers(run, capsys):
    (run.mishaps / "parrot").touch()
    words = sweep(run, "--grid", "until=1,5")
    assert main(words) == 1
    assert not (run.folder / "cot").exists()
    (run.mishaps / "parrot").unlink()
    assert main([*words, "--workers", "2", "--save-latents"]) == 0
    assert [it["correct"] for it in run.records("own_methods.Parrot")] == [True, True, False]
    assert load_latents(run.folder / "own_methods.Parrot", "4")["4"]["number"].tolist() == [4.0]
    assert capsys.readouterr().err.count("Loading") == 2


def test_a_settings_file_gives_lists_and_the_command_line_replaces_them(tiny_checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sweep.toml").write_text('dev = 2\nstop = ["a,b", "\\n\\n"]\n[grid]\nsteps = [1, 2]\nltpo.lr = [0.5]\n')
    for words, stop in (([], ["a,b", "\n\n"]), (["--stop", "x"], ["x"])):
        assert main(["sweep", "--config", "sweep.toml", "--model", tiny_checkpoint, "--dry-run", *words]) == 0
        settings, _ = json.JSONDecoder().raw_decode(capsys.readouterr().out)
        assert (settings["stop"], list(settings["to_run"])) == (stop, ["ltpo,steps=1,lr=0.5", "ltpo,steps=2,lr=0.5"])
    assert not Path("runs").exists()
