import subprocess
import sys

import pytest

from latentfuse.answers import equivalent, final_answer, vote

OPTIONS = ("B cells", "T cells", "12", "platelets")


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"First \boxed{3}. On reflection it is \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"So \boxed{\{1, 2\}}, inside \boxed{} as asked.", r"\{1, 2\}"),
        (r"$x = \boxed{1}$ or $x = \boxed{-2}$", "1, -2"),
        (r"\boxed{\boxed{5}}", "5"),
        (r"It is \boxed{8}, or \boxed{9", "8"),
        ("The answer is 18 dollars for 9 eggs.\nCheck: 9 * 2.", "18"),
        ("The answer is 3 + 4 = 7 apples.", "7"),
        ("**Answer:** $\\sqrt{2}$, by rule 3.", r"\sqrt{2}"),
        ("The final answer is:\n\\[\n\\frac{3}{4}\n\\]", r"\frac{3}{4}"),
        ("Answer: first take 3 * 4 = 12.\nDoubling gives 24.", "24"),
        ("#### Step 2\nShe has 5 left.\n#### 5", "5"),
        ("It costs $5 and $10, so $15 in all.", "$15"),
        ("She read pages 10-12", "12"),
        ("The change is -4 degrees.", "-4"),
        ("That makes $2 \\times 6 = 12$ for each $x$.", "12"),
        ("The area is 25 cm^2.", "25"),
        ("The answer is Paris.", "Paris"),
        ("p - q", "p - q"),
        ("I cannot tell.", None),
        ("<think>it is 3", None),
        ("", None),
    ],
)
def test_final_answer(response, answer):
    assert final_answer(response) == answer


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        (r"\boxed{\textbf{(D)}}", "D"),
        (r"\boxed{c}", "C"),
        (r"\boxed{\text{B cells}}", "A"),
        (r"\boxed{12.0}", "C"),
        (r"\boxed{B. T cells}", "B"),
        (r"\boxed{A, B}", None),
        (r"\boxed{E}", None),
        ("The answer is A because they make antibodies.", "A"),
        ("Answer: A clot needs them, so option D.", "D"),
        ("The answer is platelets.", "D"),
        ("The correct option is (b).", "B"),
        ("B. T cells", "B"),
        ("A. B cells\nB. T cells\nC. 12\nD. platelets", None),
        ("(A) no\n(B) no\n(C) no\n(D) no", None),
        ("Option A is wrong. So is option B. That leaves (D).", "D"),
        ("A cell is small.", None),
    ],
)
def test_chosen_option(response, letter):
    assert final_answer(response, OPTIONS) == letter


@pytest.mark.parametrize("loop", ["\\boxed{", "1,", "1", "$", "\\(", "answer is ", " ", "{", "(A", "\\text{"])
def test_a_model_that_loops_does_not_hang_extraction(loop):
    assert final_answer(loop * 20_000 + "\nSo \\boxed{A}", OPTIONS) == "A"
    assert final_answer(f"So {loop * 20_000} then\nThe answer is 7.") == "7"
    assert final_answer(f"So {loop * 20_000} then\nit makes 7.") is not None


@pytest.mark.parametrize(
    ("gold", "answer", "same"),
    [
        ("10,\\!080", "10080", True),
        ("1200", "1{,}200 \\text{ dollars}", True),
        ("1200", "1 200", True),
        ("12.5", "12.5\\%", True),
        ("0.35", "35%", True),
        ("35%", "0.35%", False),
        ("1000000", "1000001", False),
        ("-5", "\u22125", True),
        ("-5", "5", False),
        ("0", "2e-9", False),
        ("2", "2x", False),
        ("2", "2\\pi", False),
        ("2e-9", "\\frac{1}{500000000}", True),
        ("8e-9", "\\frac{1}{500000000}", False),
        ("\\frac{1}{3}", "0.333333", True),
        ("\\frac{1}{3}", "0.33", False),
        ("3\\sqrt{13}", "\\sqrt{117}", True),
        ("(a+5)(b+2)", "ab + 2a + 5b + 10", True),
        ("1,-2", "-2, 1", True),
        ("(3,4]", "(3,4)", False),
        ("x=5", "5", True),
        ("90^\\circ", "90", True),
        ("\\text{Evelyn}", "evelyn", True),
        ("\\text{(C)}", "C", True),
        ("listen", "silent", False),
    ],
)
def test_equivalent(gold, answer, same):
    assert equivalent(gold, answer) is same


def test_equivalent_answers_vote_together():
    result = vote(["It is 9", "It is 1,200", "No idea.", r"\boxed{1200.0}"]).result()
    assert (result.winner, result.count, result.answers) == (1, 2, ["9", "1,200", None, "1200.0"])
    assert vote([r"\boxed{2}", r"\boxed{\frac12}", r"\boxed{0.5}"]).result().winner == 1
    assert vote(["Answer: A", "Answer: D", r"\boxed{\text{platelets}}"], OPTIONS).result().winner == 1
    assert vote(["No idea.", "Nor have I."]).result().count == 0


def test_an_unguarded_script_runs_once_and_exits(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom latentfuse.answers import equivalent\n"
        "print(equivalent('1/2', '2/4'), 'torch' in sys.modules, 'sympy' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-X", "dev", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True False False\n", "")
