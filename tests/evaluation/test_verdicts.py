"""Responses that are easy to misgrade, each with the golds that it meets and the golds that it misses."""

import json

import pytest

from latentfuse.answers import final_answer, vote
from latentfuse.evaluation import Problem, grade, load_questions


def check(response, right, wrong, question="?"):
    verdicts = {gold: grade(Problem("0", question, gold), response).correct for gold in right + wrong}
    assert verdicts == dict.fromkeys(right, True) | dict.fromkeys(wrong, False)


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"\boxed{5}", ["5 (figs)", "5(figs)", "5 (square feet)", "5 (km/h)", "5 (cm^2)", "5 (m2)"], ["6 (figs)"]),
        (r"\boxed{5}", ["5 (t-shirts)", "5 ($)", "5 (%)", "5 (°F)", "5 (m)", "5 (L)", "5 (2-liter bottles)"], []),
        (r"\boxed{5}", ["$5.00 (dollars)", "5 (quarters)", "5 (dozen)", "5 (boys and girls)"], ["5 (figs); 2 (pears)"]),
        (r"\boxed{5}", [], ["5 (x)", "5(m)", "5 (x+1)", "5 (a-b)", "5 (mod 7)", "5 (or 6)", "5 (remainder 2)"]),
        ("She has 5 figs left.", ["5 (figs)"], ["50 (figs)"]),
        (r"\boxed{5 \text{ (figs)}}", ["5", "5 (figs)"], ["4"]),
        (r"\boxed{0.75}", ["3/4 (cup)", "75 (%)", "¾ (cup)", "3/4 cup"], ["3 (cups)"]),
        (r"\boxed{8 \text{ quarters}}", ["8 (quarters)", "2"], ["8"]),
        (r"\boxed{3:30}", ["3:30 (p.m.)"], ["3:45 (p.m.)"]),
        (r"\boxed{5, 2}", ["5 (figs); 2 (pears)"], ["5 (figs); 3 (pears)", "5 (figs)"]),
    ],
)
def test_a_unit_in_brackets(response, right, wrong):
    check(response, right, wrong)


@pytest.mark.parametrize(
    "form", ["The answer is @ cups.", "So she needs @ cups.", r"\boxed{@}", "It takes **@**.", "@"]
)
@pytest.mark.parametrize(
    "amount",
    ["3 1/2", "3½", "3 ½", r"3\frac{1}{2}", r"3 \tfrac12", "3 1\u20442", "3 and 1/2", "3 and a half", "3 100/200"],
)
def test_a_mixed_number(form, amount):
    check(form.replace("@", amount), ["3.5", "7/2", "3 1/2", "3½"], ["3", "1/2", "2", "1.5", "15.5"])


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"\boxed{1.5}", ["1 1/2", "1½", "1 1/2 (hours)", "1 1/2 cups", "one and a half"], ["1 1/3", "11/2", "½"]),
        (r"\boxed{\frac{1}{2}}", ["½", "1\u20442", "one half", "half"], ["⅓", "1½", "-½"]),
        (r"\boxed{-2.75}", ["-2 3/4", "-2¾"], ["2 3/4", "-1 1/4"]),
        (r"\boxed{\frac{\sqrt{9}}{2}}", ["1 1/2", "1½"], ["½"]),
        (r"\boxed{x = 1 1/2}", ["1.5"], ["0.5"]),
        (r"\boxed{\frac{x}{2}}", ["½x"], ["½"]),
        (r"The answer is 3 $\frac{1}{2}$ cups.", ["3.5"], ["3"]),
        (r"\boxed{33\frac{1}{3}\%}", ["33 1/3", "1/3"], ["33"]),
        (r"\boxed{\frac{2007}{2008}}", ["4014/4016"], ["2008/2009"]),
        ("The answer is **3** and a half.", ["3.5"], ["3"]),
        ("The answer is 3 + 1/2 cups.", ["3.5"], ["3"]),
        (r"\boxed{3 \text{ and } \frac{1}{2}}", ["3.5", "3, 1/2"], ["3"]),
        (r"\boxed{1/0}", [], ["1", "0"]),
    ],
)
def test_fractions_in_any_spelling(response, right, wrong):
    check(response, right, wrong)


@pytest.mark.parametrize("form", ["3 @", "The answer is 3 @.", r"\boxed{3 @}", r"\boxed{3 \text{ @}}", "It is 3 @."])
def test_words_that_change_a_number_are_no_unit(form):
    values = {
        **{"and a half": "3.5", "and three quarters": "3.75", "cups and a half": "3.5", "quarters": "0.75"},
        **{"fifths of the cake": "0.6", "halves": "1.5", "tenths": "0.3", "squared": "9", "cubed": "27"},
        **{"factorial": "6", "dozen eggs": "36", "hundred": "300", "hundred thousand": "300000", "point five": "3.5"},
        **{"times 4": "12", "plus two": "5", "over 4": "3/4", "to the power of 4": "81", "and a half dozen": "42"},
        **{"hours and 30 minutes": "3.5", "and a half million": "3500000"},
    }
    for words, value in values.items():
        check(form.replace("@", words), [value], ["3"])
    for words in ("or more", "or four", "and a bit", "doubled", "plus x", "to the fourth power", "divided by 0"):
        check(form.replace("@", words), [], ["3"])


@pytest.mark.parametrize("form", ["The answer is 3 @.", r"\boxed{3 \text{ @}}", "It is 3 @."])
def test_other_words_are_still_a_unit(form):
    units = ("square feet", "meters squared", "fifth graders", "seconds", "times", "times a day", "more apples")
    for words in (*units, "points", "cubes", "quarts", "percent", "boys and girls", "cubed potatoes"):
        check(form.replace("@", words), ["3"], ["9"])


def test_a_question_may_count_quarters_or_dozens():
    check("She has 3 quarters.", ["3", "3 quarters"], ["4"], "Ann has 5 quarters and spends 2. How many are left?")
    check(r"\boxed{3 \text{ dozen}}", ["3"], ["4"], "How many dozen eggs is that?")
    check(r"\boxed{3}", ["3 dozen"], ["3 and a half"], "How many dozen eggs is that?")
    check("He earns 500 over 4 weeks.", ["500"], ["125"], "What does he earn in 4 weeks?")


YES, NO = (
    ["true", "True", "yes", "Yes. Fish have fins.", "Yes, they do"],
    ["false", "No", "No, it has 2.", "No (never)"],
)


@pytest.mark.parametrize(
    ("response", "yes"),
    [
        (r"\boxed{Yes}", True),
        (r"\boxed{\text{True}}", True),
        (r"\boxed{\textbf{No}}", False),
        (r"\boxed{\text{No, they do not}}", False),
        ("The answer is yes, because they have 7 fins.", True),
        ("**Answer: No**\nThey have 4 legs.", False),
        ("Yes. A trout has 7 fins.", True),
        ("No, none of them does.", False),
        ("A trout has 7 fins, so the statement is true.", True),
        ("Yes, at first sight. But the answer is no.", False),
    ],
)
def test_yes_and_no(response, yes):
    check(response, *((YES, NO) if yes else (NO, YES)))


def test_what_only_looks_like_a_yes_or_no():
    check(r"\boxed{No}", [], ["No solution", "No. 5", "No, yes", "no-one", "0", "Norway"])
    for response in (r"\boxed{\text{Yes or no}}", "It is not true.", r"\boxed{\text{True north}}", r"\boxed{1}"):
        check(response, [], ["true"])
    check("Yes, she has 18 left.", ["18"], [])
    check("The answer is: No, she has 6 left.", ["6", "No"], ["Yes"])
    check("I cannot say whether it is true.", [], ["true"])
    check("No. Wait, actually yes.", ["true"], ["false"])
    assert final_answer(r"\boxed{Yes}", ("False", "True")) == "B"
    assert final_answer(r"\boxed{Yes}", ("True, False", "False, False")) is None


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("\\boxed{C = 2\\pi r}\n\n**Answer: B**", "B"),
        ("\\boxed{A = \\pi r^2}\nThe correct option is (D).", "D"),
        (r"\boxed{A \cap B}, so the answer is D.", "D"),
        (r"\boxed{C(5, 2)} ways. Answer: A", "A"),
        (r"\boxed{D \approx 3.1}, which is option B.", "B"),
        ("\\boxed{C = 2\\pi r}\n\\boxed{B}", "B"),
        ("**Answer: B**\n\\boxed{C = 2\\pi r}", "B"),
        (r"The radius is \boxed{12}. Answer: B", "B"),
        (r"\boxed{C = 2\pi r}", None),
        (r"The answer is A + B.", None),
        (r"\boxed{A = 4\pi}", "D"),
        (r"\boxed{C = 12}", "C"),
        (r"\boxed{C}. Otherwise the answer would be B.", "C"),
        (r"\boxed{C}. Option A: this is incorrect.", "C"),
        (r"\boxed{C}. Wait, the answer is B.", "B"),
        (r"\boxed{C}. On reflection, \boxed{B", "B"),
        (r"\boxed{A} or \boxed{B}", None),
    ],
)
def test_a_letter_in_a_formula_is_no_option(response, letter):
    assert final_answer(response, ("10", "the rim", "12", r"$4 \pi$")) == letter


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("So the answer is ] } }.", ["] } }", "]}}"], ["] }", "]", "] } } }", "} ] }"]),
        ("So the answer is ] }.", ["] }"], ["] } }", "]", "] )"]),
        ("The answer is `) >`.\nThat closes all 2.", [") >"], [")", "2"]),
        (r"\boxed{] \}}", ["] }"], ["]"]),
        (r"Stack: { [. So $\boxed{] }}$.", ["] }"], ["]"]),
        (r"\boxed{} ]}", ["} ]"], ["]"]),
        (r"\boxed{\text{) ]}}", [") ]"], [")"]),
        (r"\boxed{]}", ["]"], ["] }"]),
        (r"\boxed{\{\}}", [r"\emptyset"], ["{"]),
        (r"\boxed{{}^{5}C}", ["{}^{5}C"], ["{"]),
        ("> ) }", ["> ) }"], ["> )"]),
        ("The answer is 5} + 1.", [], ["5"]),
    ],
)
def test_brackets_are_compared_one_by_one(response, right, wrong):
    check(response, right, wrong)


@pytest.mark.parametrize(
    "response",
    [
        "Width: \\boxed{2}\nHeight: \\boxed{5}",
        "- **Width:** $\\boxed{2}$ cm\n- **Height:** $\\boxed{5}$ cm",
        "Width: \\boxed{2 \\text{ cm}}\n\nHeight: \\boxed{5 \\text{ cm}}",
        "(a) \\boxed{2}\n(b) \\boxed{5}",
        r"The width is \boxed{2} and the height is \boxed{5}.",
        "\\[ w = \\boxed{2} \\]\n\\[ h = \\boxed{5} \\]",
        "So the width is \\boxed{2}.\n\nDividing 10 by it gives the height. That makes \\boxed{5}.",
        "The answer is 2 and 5.",
    ],
)
def test_an_answer_in_parts(response):
    check(response, ["2, 5", "(2, 5)", "2 and 5", "2; 5"], ["2", "3, 5", "2, 6", "2, 5, 7"])


def test_boxes_that_are_no_parts_of_one_answer():
    check("Width: \\boxed{2}\nHeight: \\boxed{5}\nArea: \\boxed{10}", ["10"], ["2, 5", "5, 10"])
    check("Width: \\boxed{2}\nCorrection: \\boxed{5}", ["5"], ["2, 5"])
    check(r"\boxed{2}. Wait, it is \boxed{5}.", ["5"], ["2, 5"])
    check("Width: \\boxed{2}\nHeight: \\boxed{5}\nBoth: \\boxed{2, 5}", ["2, 5"], ["5"])
    check("Width: \\boxed{5}\nHeight: \\boxed{5}", ["5, 5", "(5, 5)"], ["2, 5"])
    check("Width: \\boxed{2}\nFinal answer: \\boxed{5}", ["5"], ["2, 5"])
    check("x: \\boxed{5}\ny: \\boxed{2}", ["x=5, y=2", "2, 5"], ["x=2, y=5", "(2, 5)"])
    check("First: \\boxed{(1,2)}\nSecond: \\boxed{(3,4)}", ["(1,2), (3,4)", "(3,4)"], ["(1,2)"])
    assert final_answer("Step 1: \\boxed{2}\nStep 2: \\boxed{5}") == "5"


@pytest.mark.parametrize("finish_reason", ["stop", "length"])
@pytest.mark.parametrize(
    ("response", "stands"),
    [
        (r"\boxed{52}. Wait, that is wrong. It is \boxed{6", False),
        (r"\boxed{52}. Let me redo it: \boxed{\frac{1}{", False),
        (r"\boxed{52}. Wait, that is wrong. It is \boxed{", False),
        (r"\boxed{52}. I made a mistake. It is \boxed{5", False),
        (r"\boxed{52}. Once more: \boxed{521", False),
        (r"The answer is 52. No: \boxed{6", False),
        (r"\boxed{52}. That's not right. Let me", False),
        (r"\boxed{52}. Actually, the answer is 6.", False),
        (r"\boxed{52}. So \boxed{52}. So \boxed{5", True),
        (r"\boxed{52}. So \boxed{", True),
        (r"\boxed{52}. Wait, the answer is supposed to have 2 digits. It does.", True),
        (r"\boxed{52}. Hmm, no. \boxed{", False),
        (r"\boxed{52} is wrong. The answer is 6.", False),
        (r"\boxed{52}. This is not correct for x = 0, but x > 0 here.", True),
        (r"\boxed{52}. Wait, let me check if I made a mistake. No, the answer is correct.", True),
        (r"\boxed{6}. That is wrong. It is \boxed{52}.", True),
        (r"\boxed{6}. That is wrong. The answer is 52. So", True),
    ],
)
def test_a_withdrawn_answer_does_not_count(response, stands, finish_reason):
    assert grade(Problem("0", "?", "52"), response, finish_reason).correct is stands


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("The final answer is (t, 2) for every integer t.", ["(t, 2)"], ["2", "(2, t)", "(t, 3)"]),
        ("The final answer is $(t, 2)$, where $t$ is any integer.", ["(t, 2)"], ["2"]),
        (r"\boxed{(t, 2) \text{ for every integer } t}", ["(t, 2)"], ["2", "(t, 2) for all odd t"]),
        (r"\boxed{(t, 2), \quad t \in \mathbb{Z}}", ["(t, 2)"], ["2"]),
        (r"\boxed{(t, 2)}", ["(t, 2) for every integer t"], ["(t, 3) for every integer t"]),
        ("So the solutions are (t, 2) for every integer t.", ["(t, 2)"], ["2"]),
        ("The answer is 2n + 1, where n is an integer.", ["2n+1"], ["2", "1"]),
        ("The answer is 2k for some k.", ["2k"], ["2"]),
        ("The answer is n(n+1)/2 for n > 0.\nThat is all.", [r"\frac{n(n+1)}{2}"], ["0", "2"]),
        ("The answer is f(x) = x^2 + 1 for all real x.", ["x^2+1"], ["1"]),
        ("The answer is [0, 1) because 1 is a pole.", ["[0, 1)"], ["1", "[0, 1]"]),
        ("The answer is 2^n - 1 moves.", ["2^n-1"], ["2"]),
        ("The answer is (3, 4) on the line y = 4.", ["(3,4)"], ["4"]),
        ("The answer is 3 for Tom + 4 for Ann = 7.", ["7"], ["3"]),
        ("The answer is 7, since 12 - 7 = 5.", ["7"], ["5"]),
        ("The answer is 5 N for each of 2 ropes.", ["5"], ["2"]),
        ("The answer is $18 for 9 eggs.", ["18"], ["9"]),
    ],
)
def test_a_stated_formula_before_prose(response, right, wrong):
    check(response, right, wrong)


@pytest.mark.parametrize(
    ("gold", "unit", "right", "wrong"),
    [
        (
            "0.333",
            "$m l^2$",
            [r"\frac{1}{3} m l^2", r"I = \frac{ml^2}{3}", r"\tfrac13 M\ell^{2}", "ml^2/3", "0.33 m l^2", "1/3"],
            [r"\frac{1}{12} m l^2", r"\frac{1}{3} m l^3", "0.333 m l", r"\frac13 m l^2 + m d^2", "m l^2"],
        ),
        ("6.283", r"$\sqrt{\frac{b}{a+g}}$", [r"2\pi\sqrt{\frac{b}{g+a}}", r"2\pi"], [r"2\pi\sqrt{\frac{b}{g}}"]),
        ("-0.75", r"$\frac{v^2}{k}$", [r"-\frac{3v^2}{4k}"], [r"\frac{3v^2}{4k}"]),
        ("0.707", "$u_1$", [r"\frac{u_1}{\sqrt{2}}", r"\frac{\sqrt2}{2} u_{1}"], [r"\sqrt{2} u_1"]),
        ("3.1416", "$c^2 d$", [r"\pi c^2 d"], [r"2 \pi c^2 d"]),
        ("6.283", r"$\rho_s G M$", [r"2\pi G M \rho_s"], [r"\pi G M \rho_s"]),
        ("-2", r"$\frac{G M}{R^2}\left(\sqrt{z^2+R^2}-z\right)$", [r"-\frac{2GM}{R^2}(\sqrt{z^2+R^2}-z)"], ["2"]),
        ("3.8", "$N$", ["3.8 N", r"3.8 \text{ N}", "3.8 newtons", "3.8e0 N"], ["38 N"]),
        ("-5", "$e$", ["-5e", "-5"], ["5e"]),
        ("0.866", r"$\mathrm{m} / \mathrm{s}^2$", [r"\frac{\sqrt3}{2} \mathrm{~m}/\mathrm{s}^2", "6/7 m/s^2"], ["3"]),
    ],
)
def test_a_scibench_answer_may_carry_its_unit(tmp_path, gold, unit, right, wrong):
    path = tmp_path / "one.jsonl"
    path.write_text(json.dumps({"problem_text": "Find it.", "answer_number": gold, "unit": unit}))
    problem = load_questions(path)[0]
    assert [answer for answer in right + wrong if grade(problem, rf"\boxed{{{answer}}}").correct] == right


@pytest.mark.parametrize(
    ("question", "responses"),
    [
        ("?", [r"\boxed{3}", "The answer is 3 1/2 cups.", "3 and a half"]),
        ("?", ["3 squared", r"\boxed{3}", "3 cups"]),
        ("Do fish have fins?", ["No, 7 do not.", "Yes. They have 7.", r"\boxed{\text{True}}"]),
        ("?", ["The answer is ] }.", "The answer is ] } }.", r"\boxed{] \} \}}"]),
        ("?", ["Width: \\boxed{3}\nHeight: \\boxed{5}", "Width: \\boxed{2}\nHeight: \\boxed{5}", r"\boxed{2, 5}"]),
        ("?", [r"\boxed{9}", "Eggs: \\boxed{9}\nDollars: \\boxed{18}", r"\boxed{18}"]),
        ("?", [r"\boxed{5}. No, \boxed{6", r"\boxed{5}", "It is 5."]),
        ("?", [r"\boxed{2}", "The answer is (t, 2) for every integer t.", r"\boxed{(t,2)}"]),
        ("?\nGive the answer in $m l^2$.", [r"\boxed{\frac13 m l}", r"\boxed{\frac{m l^2}{3}}", r"\boxed{\frac13}"]),
    ],
)
def test_the_vote_follows_the_same_rules(question, responses):
    result = vote(responses, question=question).result()
    assert (result.winner, result.count) == (1, 2)
