import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentfuse.answers import algebra, equivalence
from latentfuse.evaluation import Problem, grade, load_questions

OPTIONS = ("wood", "glass", "iron", "wool")


@pytest.fixture
def load(tmp_path):
    def load(**row):
        path = tmp_path / "one.jsonl"
        path.write_text(json.dumps(row))
        return load_questions(path)[0]

    return load


@pytest.mark.parametrize(
    ("response", "gold", "correct"),
    [
        ("$4,310.00.", "Add them up.\n#### 4,310", True),
        ("So she pays $4,310.00.", "#### 4,310", True),
        ("310", "#### 4,310", False),
        ("$4,310.00.", "#### 310", False),
        (r"\boxed{35\%}", 35, True),
        (r"\boxed{7}", "007", True),
        (r"\boxed{7}", 7.0, True),
        (r"\boxed{0}", 0, True),
        ("2e-9", "8e-9", False),
        ("2e-9", 2e-9, True),
        (r"It is \boxed{2 \times 10^{-9}}.", "2e-9", True),
        (r"<think>maybe \boxed{3}</think> It is 4.", 4, True),
        (r"<think>maybe \boxed{3}</think> It is 4.", 3, False),
        (r"maybe \boxed{3}</think> It is 4.", 4, True),
        (r"\boxed{3} or \boxed{4}", 4, False),
        (r"\boxed{\frac{2}{4}}", r"Halve it: $\boxed{\frac12}$.", True),
        ("New York.", "new york", True),
    ],
)
def test_open_answers(load, response, gold, correct):
    result = grade(load(question="?", answer=gold), response)
    assert (result.correct, result.status) == (correct, "answered")


@pytest.mark.parametrize(
    ("response", "gold", "correct", "status"),
    [
        ("Answer: Both seem close. Answer: D", "D", True, "answered"),
        ("A magnet attracts iron, so **(C)**.", "C", True, "answered"),
        ("A magnet attracts iron, so **(C)**.", "A", False, "answered"),
        ("Cannot tell.", "C", False, "unparsed"),
    ],
)
def test_options(response, gold, correct, status):
    result = grade(Problem("0", "?", gold, OPTIONS), response)
    assert (result.correct, result.status) == (correct, status)


@pytest.mark.parametrize(
    ("response", "finish_reason", "correct"),
    [
        (r"<think>maybe \boxed{4}", "length", False),
        (r"<think>maybe \boxed{4}", "stop", False),
        ("First, 2 + 2 = 4 and then", "length", False),
        (r"It is \boxed{4}. It is. It is. It", "length", True),
    ],
)
def test_a_cut_off_response_is_right_only_if_it_gave_its_answer(response, finish_reason, correct):
    result = grade(Problem("0", "?", "4"), response, finish_reason)
    assert (result.correct, result.status) == (correct, "truncated")


def test_no_gold_means_no_verdict():
    result = grade(Problem("0", "?"), r"\boxed{4}")
    assert (result.answer, result.correct) == ("4", None)


@pytest.mark.parametrize(
    ("response", "correct"),
    [
        (r"4.3\times10^{-6}", True),
        (r"\boxed{4.3 \times 10^{-6} \mathrm{~m}}", True),
        (r"The answer is 4.41e-6 m.", True),
        (r"\boxed{d \approx 4.1 \times 10^{-6}\,\text{m}}", True),
        (r"\boxed{\frac{1}{240000}}", True),
        (r"\boxed{4.5 \times 10^{-6}}", False),
        (r"\boxed{-4.2 \times 10^{-6}}", False),
        (r"\boxed{4.2}", False),
        (r"\boxed{0}", False),
    ],
)
def test_scibench_is_asked_in_the_plain_unit_and_graded_within_five_per_cent(load, response, correct):
    problem = load(problem_text="How thick is the film?", answer_number="4.2", unit="$10^{-6}$ m")
    assert problem.text == "How thick is the film?\nGive the answer in m."
    assert grade(problem, response).correct is correct


def test_grading_works_on_many_threads():
    def verdict(n):
        return grade(Problem("0", "?", "0.5"), rf"\boxed{{{n}/6}}").correct

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(verdict, range(12))) == [n == 3 for n in range(12)]


def test_a_runaway_power_is_stopped_and_the_next_row_is_graded():
    assert equivalence.CPU_SECONDS < 5
    began = time.process_time()
    result = grade(Problem("0", "?", "12"), r"\boxed{7^{7^{7^{7}}}}")
    assert (result.correct, result.status) == (False, "timeout")
    assert time.process_time() - began < equivalence.CPU_SECONDS  # it was not this process that worked on it
    assert grade(Problem("1", "?", "12"), r"\boxed{\sqrt{144}}").correct


def test_the_shortcut_for_plain_numbers_agrees_with_algebra():
    numbers = ["7", "7.0", "007", "-7", "1,200", "1200", r"\$1200", "0.5", ".50", "2e-9", "0.000000002", "8e-9", "0"]
    for gold in numbers:
        assert [equivalence.equivalent(gold, n) for n in numbers] == [algebra.same(gold, n, 0.0) for n in numbers]


def test_the_bundled_answers():
    worked = [14 + 23 - 9, 6 * 12 - 50, 60 * 3, 4 * 2 + 3 * 5, 48 / 6 - 3, 2 * (9 + 4), 80 * 0.75, 7 * 4 + 2 * 7 * 2]
    assert [float(problem.gold) for problem in load_questions()] == worked


@pytest.mark.parametrize("gold", ["Two and two.\n#### 4\nThe answer is: 4", "Add 2 and 2. The answer is 4."])
def test_a_worked_solution_gives_its_stated_answer(load, gold):
    assert load(question="?", answer=gold).gold == "4"


def test_a_worked_solution_with_no_stated_answer_is_refused(load):
    with pytest.raises(ValueError, match=r"line 1: the answer .* is prose"):
        load(question="?", solution="She starts with two apples and is given two more, so she then has 4. " * 2)


@pytest.mark.parametrize("gold", ["B", "b", "(B)"])
def test_any_spelling_of_a_letter_finds_the_options_in_a_question(load, gold):
    problem = load(question="Which rusts?\n(A) wood\n(B) iron", answer=gold)
    assert (problem.gold, problem.choices) == ("B", ("wood", "iron"))
