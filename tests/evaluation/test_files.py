import csv
import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from latentfuse.evaluation import Problem, load_questions
from latentfuse.evaluation.data.sources import BENCHMARKS
from latentfuse.evaluation.settings import InputError

CLEAN = [Problem("0", "What is 2, doubled?", "4"), Problem("1", "Name the café's room.", "007")]
CSV = 'question,answer\n"What is 2, doubled?",4\nName the café\'s room.,007\n'
ROWS = [{"question": problem.text, "answer": problem.gold} for problem in CLEAN]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
COLOURS = ("red", "green", "blue", "grey")
GPQA = [
    {"Pre-Revision Question": "old", "Pre-Revision Correct Answer": "old", "Pre-Revision Incorrect Answer 1": "old"}
    | {"Question": f"Which is {n}?", "Correct Answer": f"right {n}\n"}
    | {f"Incorrect Answer {k}": f"wrong {k}" for k in (1, 2, 3)}
    for n in range(60)
]


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        path = tmp_path / name
        if isinstance(content, list):
            content = "\n".join(json.dumps(row, ensure_ascii=False) for row in content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_questions(path, **options)

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV),
        ("BOM.CSV", "\ufeff" + CSV),
        ("crlf.csv", CSV.replace("\n", "\r\n")),
        ("empty-rows.csv", CSV.replace("\n", "\n\n , \n")),
        ("capitals.csv", CSV.replace("question,answer", "QUESTION , Answer ")),
        ("title.csv", "My quiz, spring term\nQuestions\n\n" + CSV),
        ("semicolons.csv", "sep=;\nanswer;question\n4;What is 2, doubled?\n007;Name the café's room."),
        ("tabs.tsv", "question\tanswer\t\nWhat is 2, doubled?\t4\t\nName the café's room.\t007\t\n"),
        ("joined.csv", CSV.replace("4\n", "4\nquestion,answer\n")),
        ("decomposed.csv", CSV.replace("é", "e\u0301")),
        ("lines.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n \r\n")),
        ("lines.json", JSONL),
        ("array.jsonl", json.dumps(ROWS, indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
    ],
)
def test_files_as_people_save_them_load_the_same(load, name, content):
    assert load(name, content) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "--encoding"),
        ("a.csv", CSV.encode("utf-16"), "--encoding"),
        ("a.csv", "", "holds no questions"),
        ("a.csv", "question,answer\n", "holds no questions"),
        ("a.csv", "task,result\nWhy?,4\n", "--question-column"),
        ("a.csv", CSV + "One, two or three?,2\n", "line 4: 3 cells for the 2 columns"),
        ("a.csv", CSV + "Total\n", "line 4: 1 cell for"),
        ("a.csv", CSV + ",11\n", "line 4: question is empty"),
        ("a.csv", CSV + '"Unclosed,1\nNext?,2\n', "line 4: .* close each quoted cell"),
        ("a.csv", CSV + "Half of 0?,#DIV/0!\n", "line 4: .* spreadsheet error"),
        ("a.csv", CSV + "Half of 0?,n/a\n", "line 4: the answer is n/a"),
        ("a.csv", "question,answer,Answer\nWhy?,1,2\n", "two columns are named answer"),
        ("a.csv", "question;answer\nHalf of 7?;3,5\n", "line 2: .* --decimal comma"),
        ("a.csv", "question,A,B,answer\nWhich?,x,y,A\nWhich?,x,y,C\n", "line 3: the answer 'C' is none of the 2"),
        ("a.csv", "question,A,B,C,answer\nWhich?,x,y,z,1\n", "from 0 or from 1"),
        ("a.csv", "question,A,B,C,answer\nWhich?,2,0,1,0\n", "index or its text"),
        ("a.csv", "question,A,B,C,answer\nWhich?,x,,z,A\n", "option 2 is empty"),
        ("a.csv", "question,choices,answer\nWhich?,['x' 'y'],0\n", "not a list of options"),
        ("a.jsonl", JSONL + '{"question": "Cut', "line 3: not JSON"),
        ("a.jsonl", JSONL + '\n{"answer": 1}', "line 4: question is empty"),
        ("a.jsonl", JSONL + "[1]", "is not an object"),
        ("a.jsonl", '{"question": "\\ud83d"}', "surrogate"),
        ("a.jsonl", [{"question": "Which?", "choices": COLOURS, "answer": 4}], "none of the 4 options"),
        ("a.json", json.dumps([*ROWS, {"question": ["x"]}]), "row 3: question is"),
        ("a.jsonl", [{"question": "Who?", "context": {"title": "Ann"}}], "line 1: context is .* --context-column"),
        ("a.parquet", "text", "not a readable Parquet file"),
        ("a.xlsx", "text", "save it as"),
    ],
)
def test_a_faulty_file_is_named_with_its_row_and_cause(load, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(name, content)


def test_options_settle_what_a_file_leaves_open(load):
    assert load("a.csv", CSV.encode("cp1252"), encoding="cp1252") == CLEAN
    assert load("a.csv", "question;answer\nHow much?;1.234,5\n", decimal="comma")[0].gold == "1234.5"
    assert load("a.csv", "question,A,B,C,answer\nWhich?,x,y,z,1\n", gold_format="index1")[0].gold == "A"
    columns = {"question_column": "Task", "gold_column": "key", "choices_column": "x,y", "id_column": "no"}
    assert load("a.csv", "no,task,x,y,key\n9,Which?,up,down,down", **columns) == [
        Problem("9", "Which?", "B", ("up", "down"))
    ]
    with pytest.raises(InputError, match="did you mean answer"):
        load("a.csv", CSV, gold_column="anser")


def test_a_headerless_line_keeps_its_cells_as_text(load):
    [problem] = load("mmlu.csv", "How many legs has a snake?,None,02,NA,4,A")
    assert (problem.choices, problem.gold) == (("None", "02", "NA", "4"), "A")
    assert len(load("mmlu.csv", "Pick one,input,question,x,y,A\nAnd again,a,b,c,d,D\n")) == 2


def test_every_row_loads(load):
    rows = [
        {"id": "q", "question": "One\u2028two?", "answer": 3},
        {"id": "q", "question": "One\ntwo?", "answer": 0.5},
        {"id": "q#2", "question": "One\ntwo?", "answer": 0.5},
        {"question": "Open?", "answer": None},
    ]
    problems = load("rows.json", rows)
    assert [problem.text for problem in problems] == [row["question"] for row in rows]
    assert [problem.gold for problem in problems] == ["3", "0.5", "0.5", None]
    assert len({problem.id for problem in problems}) == 4
    assert load("a.csv", 'question\n"One\u2028two\r\nthree?"\n') == [Problem("0", "One\u2028two\nthree?")]
    assert load("a.json", '{"question": "?", "answer": 1.10}')[0].gold == "1.10"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.jsonl", [{"question": "The sky?", "choices": COLOURS, "answer": 2}]),
        ("text.jsonl", [{"question": "The sky?", "options": COLOURS, "answer": "blue"}]),
        ("dict.jsonl", [{"question": "The sky?", "options": dict(zip("ABCD", COLOURS, strict=True)), "answer": "c"}]),
        ("letters.csv", "answer,question,A,B,C,D\nC,The sky?,red,green,blue,grey"),
        ("numbered.csv", "question,choice0,choice1,choice2,choice3,answer\nThe sky?,red,green,blue,grey,2"),
        ("printed.csv", f'question,choices,answer\nThe sky?,"{list(COLOURS)}",2'),
        ("jama.csv", "question,opa,opb,opc,opd,answer,answer_idx\nThe sky?,red,green,blue,grey,It is blue,C"),
        ("jama.jsonl", [{"question": "The sky?\nA: red\nB: green\nC: blue\nD: grey", "answer": "C"}]),
        ("jama.json", [{"question": "The sky? (A) red (B) green (C) blue (D) grey", "answer": "C"}]),
    ],
)
def test_layouts_of_options(load, name, content):
    assert load(name, content) == [Problem("0", "The sky?", "C", COLOURS)]


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ({"question": "Who?", "Passage": "Ann ran.", "topic": "sport"}, {}, "Ann ran.\n\nWho?"),
        ({"question": "Who?", "context": ["Ann ran.", "Bo sat."]}, {}, "Ann ran.\nBo sat.\n\nWho?"),
        ({"input": "3 + 4", "instruction": "Add."}, {}, "Add.\n\n3 + 4"),
        ({"question": "Who?", "context": None}, {}, "Who?"),
        ({"prompt": "Ann ran. Who?", "body": "Ann ran."}, {}, "Ann ran. Who?"),
        ({"question": "Who?", "context": {"a": 1}}, {"context_column": ""}, "Who?"),
        ({"question": "Who?", "a": "One.", "Two": "Two."}, {"context_column": "two,a"}, "Two.\n\nOne.\n\nWho?"),
    ],
)
def test_a_passage_goes_before_its_question(load, row, options, text):
    assert load("a.jsonl", [row], **options)[0].text == text


def test_an_integer_beside_a_list_of_options_is_an_index(load):
    assert load("a.jsonl", [{"question": "?", "choices": ["1", "2", "3", "4"], "answer": 2}])[0].gold == "C"


def test_gpqa_keeps_its_shuffle_in_any_part(tmp_path, load):
    with open(tmp_path / "gpqa.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, GPQA[0])
        writer.writeheader()
        writer.writerows(GPQA)
    whole = load_questions(tmp_path / "gpqa.csv")
    assert [problem.choices["ABCD".index(problem.gold)] for problem in whole] == [f"right {n}" for n in range(60)]
    assert all(len(set(problem.choices) - {"old"}) == 4 for problem in whole)
    assert min(Counter(problem.gold for problem in whole)[letter] for letter in "ABCD") >= 5
    assert load_questions(tmp_path / "gpqa.csv", range="20:30") == whole[20:30]
    assert [(p.choices, p.gold) for p in load("part.jsonl", GPQA[40:])] == [(p.choices, p.gold) for p in whole[40:]]


def test_range_sample_and_limit(load):
    def ids(**options):
        return [int(p.id) for p in load("a.jsonl", [{"question": f"{n}?"} for n in range(100)], **options)]

    assert ids(limit=3) == [0, 1, 2]
    assert ids(range="97:") == ids(range="97:500", limit=9) == [97, 98, 99]
    sample = ids(sample=10)
    assert sample == sorted(set(sample)) == ids(sample=10) != ids(sample=10, sample_seed=1)
    assert len(sample) == 10
    assert set(sample) < set(ids(sample=20))
    for options in ({"range": "100:"}, {"range": "3-5"}, {"sample": 101}, {"limit": 0}):
        with pytest.raises(InputError, match=f"--{next(iter(options))}"):
            ids(**options)


def test_a_folder_of_files_and_parquet(tmp_path):
    (tmp_path / "a.csv").write_text(CSV, encoding="utf-8")
    (tmp_path / "LICENSE").write_text("Free")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "b.parquet")
    assert load_questions(tmp_path / "b.parquet") == CLEAN
    assert [problem.id for problem in load_questions(tmp_path)] == ["a/0", "a/1", "b/0", "b/1"]


@pytest.mark.parametrize(
    ("name", "row", "gold"),
    [
        ("GSM8K", {"question": "Q?", "answer": "2 + 2\n#### 4"}, "4"),
        ("MATH-500", {"problem": "Q?", "solution": "Long.", "answer": r"\pi"}, r"\pi"),
        ("aime2024", {"Problem": "Q?", "Answer": 33}, "33"),
        ("aime2025", {"problem": "Q?", "answer": "70"}, "70"),
        ("mmlu", {"question": "Q?", "choices": COLOURS, "answer": 0}, "A"),
        ("scibench", {"problem_text": "Q?", "unit": " $10^3$", "answer_number": " \u22121.5"}, "-1.5e+3"),
        ("gpqa-diamond", GPQA[0] | {"Question": "Q?"}, "right 0"),
    ],
)
def test_benchmarks_by_name(tmp_path, monkeypatch, name, row, gold):
    """`datasets` takes a local folder with the hub id's name for the hub's copy."""
    import datasets

    hub_id, configuration, split = BENCHMARKS[name.lower().replace("h-5", "h5")]
    folder = tmp_path / hub_id
    folder.mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "rows.parquet")
    files = [{"config_name": configuration or "default", "data_files": [{"split": split, "path": "rows.parquet"}]}]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(files)}\n---\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    [problem] = load_questions(name)
    assert problem.text == "Q?"
    assert (problem.choices["ABCD".index(problem.gold)] if "gpqa" in name else problem.gold) == gold


@pytest.mark.parametrize(
    ("name", "message"), [("gsm8", "did you mean gsm8k"), ("jama", "your copy"), ("no/such.csv", "there is no file")]
)
def test_a_name_that_is_no_data_set(name, message):
    with pytest.raises(InputError, match=message):
        load_questions(name)
