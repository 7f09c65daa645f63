"""Other benchmarks' layouts, slips of typing, and rows whose gold answer is of no use. Every row here is made up."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from latentfuse.evaluation import Problem, load_questions
from latentfuse.evaluation.settings import InputError

COLOURS = ("red", "green", "blue")
SKY = Problem("0", "The sky?", "C", COLOURS)
SUMS = [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(30)]
PICKS = [{"question": f"Pick {n}.", "choices": list(COLOURS), "answer": "ABC"[n % 3]} for n in range(30)]
ASK = {"role": "user", "content": "2 + 2?"}


@pytest.fixture
def load(tmp_path):
    def load(content, suffix="jsonl", **options):
        path = tmp_path / f"a.{suffix}"
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8")
        elif suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
        elif suffix == "csv":
            write_csv(path, content)
        else:
            path.write_text("\n".join(map(json.dumps, content)))
        return load_questions(path, **options)

    return load


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def columns(pattern, labels):
    return {pattern.format(label): colour for label, colour in zip(labels, COLOURS, strict=True)}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"options": ["A)red", "B)green", "C)blue"], "correct": "C"},
        {"options": ["A)A)red", "B)B)green", "C)C)blue"], "correct": "C"},
        {"options": ["A)A)red", "B)green", "B)blue"], "correct": "C"},
        {"options": "a ) red , b ) green , b ) blue", "correct": "c"},
        {"options": ["A. red", "B. green", "C. blue"], "answer": "C. blue"},
        {"options": ["1) red", "2) green", "3) blue"], "answer": 3},
        {"options": ["(B) red", "(C) green", "(A) blue"], "answer": "A"},
        {"options": ["(A)red", "(B)green", "(C)blue"], "answer": None, "label": "C", "passage": None},
        {"options": "A) red B) green C) blue", "Answer": "C"},
        {"options": "(A) red\n(B) green\n(C) blue", "answer": "blue"},
        {"options": "A. red; B. green; C. blue", "answer": "Option C"},
        {"options": "a ) red , b ) green , c ) blue", "correct": "c"},
        {"options": "a ) red , b ) green , d ) blue", "correct": "d"},
        {"options": "['a ) red', 'b ) green', 'c ) blue']", "correct": "c"},
        {"options": columns("{}", "123"), "answer": "3"},
        {"options": columns("{}", "FGH"), "answer": "H"},
        {"Possible Answers": "A) red\nB) green\nC) blue", "Answer": "C"},
        {"choices": {"text": list(COLOURS), "label": list("ABC")}, "answerKey": "C"},
        {"choices": {"text": list(COLOURS), "label": list("123")}, "answerKey": "3"},
        {"choices": "{'text': array(['red', 'green', 'blue'], dtype=object)}", "answerKey": "C"},
        {
            "question": {
                "stem": "The sky?",
                "choices": [{"text": c, "label": "ABC"[n]} for n, c in enumerate(COLOURS)],
            },
            "answerKey": "C",
        },
        {"answers": list(COLOURS), "label": 2},
        {"endings": list(COLOURS), "label": "2"},
        columns("Answer {}", "123") | {"Correct": "C"},
        columns("Answer {}", "123") | {"Correct Answer": "Answer 3"},
        columns("Answer {}", "123") | {"Correct Answer": "blue"},
        columns("Option ({})", "ABC") | {"Answer": "c"},
        columns("{})", "ABC") | {"Answer Key": "C"},
        columns("answer{}", "ABC") | {"label": "C"},
        columns("mc_answer{}", "123") | {"correct_answer_num": "3"},
    ],
)
def test_options_are_found_and_labelled_once(load, caplog, row, suffix):
    assert load([{"question": "The sky?"} | row], suffix) == [SKY]
    assert not caplog.text


@pytest.mark.parametrize(
    ("options", "choices"),
    [
        ("A) P(A or B) B) (0, 1] C) 1,000", ("P(A or B)", "(0, 1]", "1,000")),
        ("a ) ( a + b ) , b ) 2 , 3 , c ) none", ("( a + b )", "2 , 3", "none")),
        ("1. 2.5 2. 3.5", ("2.5", "3.5")),
        ("4, 5", ("4", "5")),
        *(
            (list(choices), choices)
            for choices in [
                ("A.D. 70", "B.C. 70"),
                ("1.5", "2.5"),
                ("(a) only", "(b) only"),
                ("(A)", "(B)"),
                ("A:B", "B:A"),
                ("(1) and (2)", "(2) and (3)"),
            ]
        ),
    ],
)
def test_what_only_looks_like_a_label_stays(load, options, choices):
    assert load([{"question": "?", "options": options, "answer": "B"}])[0].choices == choices


def test_initials_are_no_labels_in_a_file_without_labels(load):
    species = ["A. thaliana", "B. subtilis", "C. elegans"]
    problems = load([*PICKS, PICKS[0] | {"choices": species}, PICKS[0] | {"choices": ["A) x", "B) y"]}])
    assert [problem.choices for problem in problems[-2:]] == [tuple(species), ("x", "y")]


def test_other_models_answers_are_no_options(load):
    row = {"question": "6 x 7?", "answer": "42", "answer_1": "42", "answer_2": "41"}
    assert load([row]) == [Problem("0", "6 x 7?", "42")]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_chats_and_dotted_paths(load, suffix):
    row = {"prompt": [ASK], "reward_model": {"ground_truth": "4"}, "Extra": {"Index": 7, "golds": ["four", "4"]}}
    assert load([row], suffix) == [Problem("0", "2 + 2?", "4")]
    paths = {"question_column": "prompt.0.content", "gold_column": "extra.golds.0", "id_column": "Extra.Index"}
    assert load([row], suffix, **paths) == [Problem("7", "2 + 2?", "four")]
    with pytest.raises(InputError, match=r"no column 'reward_model\.truth'"):
        load([row], suffix, gold_column="reward_model.truth")


def test_a_chat_keeps_its_system_turn_and_not_its_reply(load):
    system, reply = (
        {"role": "system", "content": [{"type": "text", "text": "Add."}]},
        {"role": "assistant", "content": "4"},
    )
    assert load([{"messages": [system, ASK, reply]}])[0].text == "Add.\n\n2 + 2?"
    [chat] = load([{"messages": [system, ASK, reply, ASK, reply]}])
    assert (chat.text, chat.history) == ("2 + 2?", (("system", "Add."), ("user", "2 + 2?"), ("assistant", "4")))
    for turns, message in (([ASK, reply, system], "asks nothing"), ([reply | {"role": "tool"}, reply, ASK], "'tool'")):
        with pytest.raises(InputError, match=message):
            load([{"messages": turns}])
    assert len(load(json.dumps({"questions": SUMS}), "json")) == len(SUMS)


def test_the_gold_is_in_whichever_column_is_filled(load):
    rows = [PICKS[0] | {"answer": None, "label": "B"}, SUMS[4] | {"label": None}]
    assert [problem.gold for problem in load(rows)] == ["B", "5"]
    rows = [SUMS[4] | {"label": "easy"}, SUMS[5] | {"answer": None, "label": "hard"}]
    assert [problem.gold for problem in load(rows)] == ["5", None]


@pytest.mark.parametrize(
    ("rows", "gold", "cause"),
    [
        (SUMS, "so we go on " * 6, "prose"),
        (SUMS, "It cannot be told from what is given here", "prose"),
        (SUMS, "#DIV/0!", "spreadsheet error"),
        (SUMS, "n/a", "missing"),
        (SUMS, "2-Jan", "as a date"),
        (SUMS, "2027-01-02 00:00:00", "as a date"),
        (SUMS, ["2", "3"], "is a list"),
        (SUMS, "(120)", "accountants"),
        (SUMS, "120-", "accountants"),
        (SUMS, None, "empty"),
        (PICKS, "AC", "several options"),
        (PICKS, "A, C", "several options"),
        (PICKS, "a and c", "several options"),
        (PICKS, ["A", "C"], "is a list"),
        (PICKS, "E", "none of the 3 options"),
        (PICKS, "2", "none of the 3 options"),
        (PICKS, "B) red", "none of the 3 options"),
        (PICKS, "This question was withdrawn", "none of the 3 options"),
    ],
)
def test_one_gold_of_no_use_is_named_and_ungraded(load, caplog, rows, gold, cause):
    problems = load([*rows, rows[0] | {"answer": gold}])
    assert [problem.gold for problem in problems] == [*(row["answer"] for row in rows), None]
    assert "1 of 31 questions" in caplog.text and "line 31: " in caplog.text and cause in caplog.text


@pytest.mark.parametrize("gold", ["Green", "B) green", "The answer is B.", "option b"])
def test_one_gold_in_another_form_is_named_and_graded(load, caplog, gold):
    assert load([*PICKS, PICKS[0] | {"answer": gold}])[-1].gold == "B"
    assert "line 31: " in caplog.text


def test_two_letters_among_options_inside_the_questions(load):
    rows = [{"question": "Which?\nA. x\nB. y\nC. z", "answer": gold} for gold in ("A", "B", "AC")]
    assert load(rows)[2] == Problem("2", "Which?", None, ("x", "y", "z"))


def test_two_letters_on_the_first_line_of_a_file_with_no_header(load):
    assert [problem.gold for problem in load("One?,x,y,z,AC\nTwo?,x,y,z,B\n", "csv")] == [None, "B"]


def test_a_run_names_its_ungraded_rows(run, tmp_path, caplog):
    write_csv(tmp_path / "a.csv", [*PICKS[:2], PICKS[0] | {"answer": "AB"}])
    assert run("--dataset", tmp_path / "a.csv", "--dry-run") == 0
    assert "line 4: the answer 'AB'" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("jsonl", [{"question": "?", "answer": "so we go on " * 6}], "is prose"),
        ("jsonl", [{"question": "?", "choices": [1, 2, 3, 4], "answer": 2}], "its text.* --gold-format"),
        ("jsonl", [{"question": "?", "choices": [0.5, 2.0, 1.0], "answer": 2}], "its text.* --gold-format"),
        ("jsonl", [*[PICKS[0] | {"answer": 1}] * 30, PICKS[0] | {"answer": 3}], "line 31: .* index1"),
        ("jsonl", [{"question": "?", "north": "x", "south": "y", "answer": "B"}], "north, south .*--choices-column"),
        ("jsonl", r'{"question": "What is \sqrt{4}?"}', "backslash twice"),
        ("tsv", 'question\tanswer\n"Open?\t1\nNext?\t2\nHalf of 6"\t3\n', "line 2: a cell opens a quote"),
        ("tsv", 'question\tanswer\nOpen?\t"1\nNext?\t2\nHalf?\t3"\n', "line 2: a cell opens a quote"),
        ("csv", "question;answer\nHow many?;1.200\n", "line 2: .* between thousands.* --decimal"),
        ("csv", "question;answer\nHow much?;1.200 €\n", "between thousands"),
        ("csv", "question;answer\nHow much?;3,5 kg\n", "decimal comma"),
        *(("csv", f"question,answer\nHalf?,{gold}\n", "as a date") for gold in ("2-Jan", "Jan-32", "01. Feb")),
    ],
)
def test_what_cannot_be_settled_stops_with_its_cause(load, suffix, content, message):
    with pytest.raises(InputError, match=message):
        load(content, suffix)


@pytest.mark.parametrize(
    ("content", "options", "gold"),
    [
        ('question,choices,answer\n?,"[1, 2, 3, 4]",2', {"gold_format": "text"}, "B"),
        ('question,choices,answer\n?,"[1, 2, 3, 4]",2', {"gold_format": "index0"}, "C"),
        ("question;answer\n?;1.200", {"decimal": "comma"}, "1200"),
        ("question;answer\n?;1.200", {"decimal": "point"}, "1.200"),
        ("question;answer\n?;1.200\n?;3.5", {}, "1.200"),
        ("question;answer\n?;0.125", {}, "0.125"),
        ("question,answer\n?,1.200", {}, "1.200"),
        ("question;answer\n?;3,5 kg", {"decimal": "comma"}, "3.5 kg"),
        ("question,answer\nOn what date?,2-Jan", {}, "2-Jan"),
        ("question,answer\nThe first workday?,2-Jan", {"gold_format": "text"}, "2-Jan"),
        ("question,topic,source,answer\nWhich vitamin?,food,quiz,C", {"gold_format": "text"}, "C"),
        ("question,answer\nFins?,Yes. " + "Fish have fins. " * 9, {}, "Yes"),
        *(
            (f"question,answer\n?,{gold}", {}, gold)
            for gold in ("5 (figs)", "1 1/2", "½", "true", "Yes. Fish have fins.")
        ),
    ],
)
def test_golds_that_are_settled(load, caplog, content, options, gold):
    assert load(content, "csv", **options)[0].gold == gold
    assert not caplog.text


def test_a_decimal_point_is_not_dropped_under_decimal_comma(load):
    with pytest.raises(InputError, match=r"line 3: the answer 3\.5 has a decimal point"):
        load("question;answer\n?;1,5\n?;3.5", "csv", decimal="comma")


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        ("question,result\nHalf of 8?,4", "if one of result holds answers, pass --gold-column"),
        ("question,answer\nWhich?,B", "line 2: the answer 'B' is a letter, but no options were found"),
        ("question,A,B,answer\nHalf?,2-Jan,1/3,A", "line 2: the option '2-Jan'"),
        ('question,answer\n"Open?,1\nNext?,2\nHalf of 6",3', "line 2: a cell opens a quote"),
    ],
)
def test_what_may_be_right_loads_with_a_notice(load, caplog, content, notice):
    assert len(load(content, "csv")) == 1
    assert notice in caplog.text


def test_a_quoted_cell_may_hold_lines(load, caplog):
    assert load('question\tanswer\n"One\ntwo"\t3\n', "tsv") == [Problem("0", "One\ntwo", "3")]
    assert load('question,answer\n"Given a, b\nfind c",3\n', "csv")[0].text == "Given a, b\nfind c"
    assert not caplog.text


@pytest.mark.parametrize(
    "latex",
    [
        r"\frac{1}{2}",
        r"2\times3",
        r"\beta + \theta \neq \rho",
        r"5 \text{ cm}",
        r"x \to 0",
        r"\tan x",
        r"$h\nu$ if $x\ne0$",
    ],
)
def test_latex_typed_with_one_backslash(load, latex):
    [problem] = load(f'{{"question": "{latex}", "answer": "{latex}"}}')
    assert (problem.text, problem.gold) == (latex, latex)
    others = (r"\alpha \vec{v}", r"\sqrt{2} \xi \underline{u}")
    cell = ", ".join(f"'{option}'" for option in (latex, *others))
    assert load(f'question,choices,answer\n?,"[{cell}]",A', "csv")[0].choices == (latex, *others)


@pytest.mark.parametrize(
    "text",
    [
        "Let\nu = 3\ne = 2\neq1 = 5",
        "if x:\n\tan = 1\n\text = 2",
        "name\tan\to",
        "It costs $5.\nu is $6.",
        "$$\nu = 3$$",
        "$\\pi +\ne$",
        "End of page\fthe next",
    ],
)
def test_real_tabs_and_line_breaks_stay(load, text):
    assert load([{"question": text}])[0].text == text


def test_one_backslash_forgotten_among_doubled_ones(load):
    assert load(r'{"question": "$\\pi \ne 3$, \\(a \ne b\\)"}')[0].text == r"$\pi \ne 3$, \(a \ne b\)"


@pytest.mark.parametrize(
    ("context", "question", "kept"),
    [
        ("5", "Add 15 to it.", True),
        ("5", "Add 5 to it.", True),
        ("5 cats", "Are they 15 cats?", True),
        ("x = 5", "Is x = 5.5?", True),
        ("x = 5", "Let x = 5. Double it.", False),
        ("5", "5\nDouble it.", False),
    ],
)
def test_a_context_is_dropped_only_if_the_question_quotes_it(load, context, question, kept):
    [problem] = load([{"context": context, "question": question}])
    assert problem.text == (f"{context}\n\n{question}" if kept else question)


def test_a_unit_with_symbols_is_asked_as_written(load):
    [problem] = load([{"problem_text": "Its inertia?", "answer_number": "0.333", "unit": "$m l^2$"}])
    assert problem == Problem("0", "Its inertia?\nGive the answer in $m l^2$.", "0.333", (), 0.05)


def test_gpqa_by_name_keeps_its_options_as_text(tmp_path, monkeypatch):
    import datasets

    folder = tmp_path / "Idavidrein/gpqa"
    folder.mkdir(parents=True)
    wrong = {f"Incorrect Answer {n}": text for n, text in enumerate(("NA", "1.50", "007"), 1)}
    write_csv(folder / "rows.csv", [{"Question": "How many?", "Correct Answer": "None"} | wrong])
    files = [{"config_name": "gpqa_diamond", "data_files": "rows.csv"}]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(files)}\n---\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    [problem] = load_questions("gpqa")
    assert sorted(problem.choices) == ["007", "1.50", "NA", "None"]
    assert [problem] == load_questions(folder / "rows.csv")
