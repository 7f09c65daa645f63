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
        (r"It is \boxed{8}. No, \boxed{9", "9"),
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
        ("**Final Answer:**\n\nShe makes **$18** a day from 9 eggs.", "$18"),
        ("She has **9** eggs.\nThey bring in 18 dollars.", "18"),
        ("**Answer:**\n1. She has 16 eggs.\n2. She sells 9, for $18.", "$18"),
        ("Answer: 16 - 7 = 9 eggs are left.\nSo she makes $18.", "$18"),
        ("Answer: 18\nShe sells 16 - 7 = 9 eggs.", "18"),
        ("The answer to the question is 7, as step 2 shows.", "7"),
        ("<answer>7</answer> after 2 steps", "7"),
        ("The firm made $18 million.", "$18 million"),
        (r"So the length is 2\sqrt{3}.", r"2\sqrt{3}"),
        ("So the length is 2√3 units.", r"2\sqrt{3}"),
        ("The area is 2π.", "2π"),
        ("There are 2^10 ways.", "2^10"),
        ("So it falls at 9.8 m s^{-2}.", "9.8"),
        ("So it falls at 9.8 m s^-2.", "9.8"),
        ("The film is 4.2 \u00d7 10⁻⁶ m thick.", "4.2 \u00d7 10^{-6}"),
        ("p - q", "p - q"),
        ("I cannot tell.", None),
        ("<think>it is 3", None),
        ("", None),
    ],
)
def test_final_answer(response, answer):
    assert final_answer(response) == answer


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("Final Answer: Mia will eat 7 dozen eggs in 4 weeks.", "7"),
        ("That is 84 eggs.\nSo she eats 7 dozen in 4 weeks, at 3 a day.", "7"),
        ("She eats 7 dozen, each day from 3:00 to 4:30.", "7"),
        ("In 4 weeks she eats 7 dozen.", "7"),
        ("She eats 84 eggs, or 7 dozen.", "7"),
        ("She eats 84 eggs. She needs 3.", "3"),
        ("So 12 - 9 = 3 are left after 4 weeks.", "3"),
        ("She has 3 because 12 minus 9 equals 3.", "3"),
        ("That is $12 / 4 = 3$ a week for 4 weeks.", "3"),
    ],
)
def test_prose_that_closes_by_repeating_the_question(response, answer):
    assert final_answer(response, question="Mia eats 3 eggs a day. How many dozen is that in 4 weeks?") == answer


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
        ("Option A is wrong.\nOption B is correct.\nOption D is incorrect.", "B"),
        ("B. T cells\n\nIt cannot be option D.", None),
        ("The answer is A, B and C.", None),
        (r"There are \boxed{3 \cdot 4}, so the answer is C.", "C"),
        (r"Perhaps the answer is C. No: \boxed{13}", None),
        (r"\boxed{\text{Answer: B}}", "B"),
        ('{"answer": "B"}', "B"),
        ("<answer>B</answer>", "B"),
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
        ("2", "2xy", False),
        ("2", "2ab", False),
        ("2", "2 ab", False),
        ("2", "$2abc$", False),
        ("2", "2t", False),
        ("2ab", "2", False),
        ("2ab", "2bc", False),
        ("2ab", "2ba", True),
        ("\\frac12", "\\frac{1}{2}bc", False),
        ("x + 2", "x + 2m", False),
        ("\\pi r^2", "\\pi r^2 h", False),
        ("a + b + c", "c + b + a", True),
        ("2x", "2x \\text{ cm}", True),
        ("3\\sqrt2", "d = 3\\sqrt{2} cm", True),
        ("18", "18 m", True),
        ("12", "12 GB", True),
        ("12", "12 men", True),
        ("2xy", "2xz", False),
        ("2xy", "2yx", True),
        ("18", "18kg", True),
        ("3", "3rd", True),
        ("18000000", "18 \\text{ million}", True),
        ("18", "$18 million", True),
        ("2 million", "2 billion", False),
        ("4.2e-6", "4.2 x 10^(-6)", True),
        ("4.2e-6", "4.2 \u00d7 10⁻⁶", True),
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
    assert vote(["9 in 4 days.", "7 in 4 days.", "It is 7."], question="In 4 days?").result().winner == 1
    assert vote(["No idea.", "Nor have I."]).result().count == 0


def test_a_cut_off_response_votes_only_with_an_answer_that_it_stated():
    responses = ["First take the 16", "She has 16", r"It is \boxed{7}. It is", "That makes 18.", "So 7."]
    result = vote(responses, cut_off=[True, True, True, False, False]).result()
    assert (result.winner, result.count, result.answers) == (2, 2, [None, None, "7", "18", "7"])


def test_an_unguarded_script_runs_once_and_exits(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom latentfuse.answers import equivalent\n"
        "print(equivalent('1/2', '2/4'), 'torch' in sys.modules, 'sympy' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-X", "dev", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True False False\n", "")
