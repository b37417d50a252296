import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glmjax.chat.reasoning import split_reasoning
from glmjax.evaluate.grading import mathematics
from glmjax.evaluate.grading.answers import grade
from glmjax.evaluate.grading.numbers import as_number
from glmjax.evaluate.tasks import datasets


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        (r"So \boxed{18} after 3 days.", "18"),
        (r"First \boxed{5}, but no: $\boxed{\text{6 eggs}}$ in 2 nests", "6"),
        (r"\boxed{\$1{,}250.50}", "1250.5"),
        (r"\boxed{70,\!000}", "70000"),
        (r"\boxed{1\,000}", "1000"),
        (r"\boxed{x = 2 + 3 = 5}", "5"),
        (r"\boxed{-\frac{1}{2}}", "-0.5"),
        (r"\boxed{\dfrac{-3}{4}}", "-0.75"),
        (r"It is 4, in \boxed{}", "4"),
        ("<|begin_of_box|>12<|end_of_box|> of 30", "12"),
        ("She makes $1,234,567.00.", "1234567"),
        ("It costs 15€", "15"),
        ("A loss of -$40", "-40"),
        ("A loss of $-40", "-40"),
        ("It is \N{MINUS SIGN}10 degrees", "-10"),
        ("1, 2, 3, 4", "4"),
        ("about .5", "0.5"),
        ("Wait...5", "5"),
        ("3/4", "0.75"),
        ("She makes 9 * 2 = $<<9*2=18>>18 a day.", "18"),
        ("100", "100"),
        ("-0.0", "0"),
        ("**Answer:** 42 (in 7 days)", "42"),
        ("The answer is 25% of the 80.", "25"),
        ("#### 72\nChecked in 2 ways.", "72"),
        ("#### 3. The total\nThat makes 9.", "9"),
        ("总共是623。", "623"),
        ("The answer is not 18.", None),
        ("No idea.", None),
    ],
)
def test_reads_the_number(reply, number):
    assert grade(reply, number or "18") == (number, number is not None)


def test_reads_every_gsm8k_solution(gsm8k_file):
    solutions = [json.loads(line)["answer"] for line in gsm8k_file.read_text().splitlines()]
    items = datasets.gsm8k(gsm8k_file)
    assert len(items) == 1319
    for solution, item in zip(solutions, items, strict=True):
        assert grade(solution, item.expected) == (solution.split()[-1].replace(",", ""), True)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.integers(-(10**20), 10**20),
    st.sampled_from(["{:f}", "{:,f}", "${:,.2f}", "**{:f}**", "\\boxed{{{:,f}}} in 3 steps"]),
)
def test_any_spelling_is_right_and_any_neighbour_wrong(cents, form):
    value = Decimal(cents).scaleb(-2)
    reply = f"With 2 apples we get {form.format(value)}."
    assert grade(reply, f"{value:f}")[1]
    assert not grade(reply, f"{value + Decimal('0.01'):f}")[1]


PIECES = [
    *"019-.,/{}()$=*%!\\ \n٣aAx²½北",
    r"\boxed{",
    r"\frac{",
    r"\approx",
    "####",
    "answer is",
    " or ",
    "not ",
    "E9",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.lists(st.sampled_from(PIECES), min_size=1).map("".join))
def test_any_text_gets_a_verdict(reply, expected):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("glmjax.evaluate.grading.answers.are_equal", lambda *_: False)
        for each in (expected.strip() or "?", "7", "B", "Paris", "x+1"):
            answer, correct = grade(reply, each)
            assert correct is False or (correct is True and answer)


# For each expected answer, model-labelled: the replies that are right, and those that are wrong.
NUMBERS = {
    "2": (
        [
            r"\boxed{\sqrt{4}}",
            r"\boxed{\frac{4}{2}}",
            r"\boxed{x=2}",
            r"\boxed{2\text{ cm}^2}",
            "2m",
            "the 2nd",
            "It is 2!",
        ],
        [r"\boxed{2\sqrt{3}}", r"\boxed{2\pi}", r"\boxed{2^{10}}", r"\boxed{2x}", r"\boxed{2 x}", r"\boxed{2ab}"],
        [r"\boxed{2, 3}", r"\boxed{2 3}", r"\boxed{x > 2}", r"\boxed{x \ge 2}", r"\boxed{\pm 2}", r"\boxed{2:30}"],
        [r"\boxed{2E6}", r"\boxed{2\text{ hours }30\text{ minutes}}", r"\boxed{2.0000001}", "2k"],
        [r"It is $\sqrt{2}$.", "The answer is 2√3.", "It is 3²", "It is CO2", r"\boxed{\text{none}} of the 2"],
        [r"$\boxed{3}$ or $\boxed{2}$", r"\boxed{x = 3 \text{ or } x = 2}", "It is 3 or 2.", "The answer is 2 or 3."],
        ["The answer is 2 eggs or 3 eggs", "It takes 1-2 days", "It is 3, not 2.", "What is 1 + 1?", "1/0"],
    ),
    "18": (
        [
            *("The answer is 18, since 20 - 18 = 2.", "The answer is 18 because 20 - 18 = 2", "Answer: 20 - 2 = 18"),
            *("The answer is 9 eggs * $2 = $18.", "The answer is 18 (9 * 2).", "The answer is not 20, it is 18."),
            *("She makes $18 (9 eggs at $2).", "She has 18 left because she ate 3.", "It is 18, not 20.", "$18/day"),
            *("The answer is 18. This answer is correct for all 3.", "**Final Answer**\n18\nin 2 steps", "18 a day"),
            *("答案是18\uff0c因为20-18=2。", "\uff11\uff18", "- 18", "Total - 18", "| total | 18 |", "So 18 = 9 * 2"),
            *(r"\boxed{18^{\text{th}}}", r"\boxed{18 \text{ e-books}}", r"\boxed{f(3) = 18}", "<answer>18</answer>"),
            *("Answer: After 3 days, she has 18.", "To get the answer:\n1. Take 9\n2. Double it: 18", "=> Rs.18"),
            *("9 x 2 = 18", "Answer: 18 hours or 1080 minutes", "an 18-year wait", "18 km/h", "It is *18*.", "(18)"),
            *(r"\boxed{\mathbf{18}}", r"\boxed{\textbf{\$18}}", r"\boxed{18^\circ}", r"\boxed{18} and \boxed{18}"),
            *(r"\boxed{18 \text{ dollars in 2 days}}", r"\boxed{\text{Day 3: } 18}", r"\boxed{18}, in \boxed{}"),
            *("The answer is:\n\\[\n18\n\\]\nin 2 steps", r"\boxed{9 \times 2}", "#### 18\nThe answer is in 2 parts"),
        ],
        [r"\boxed{18+}", r"\boxed{18m+n}", r"\boxed{m + 18}", r"\boxed{18 - ab}", r"\boxed{\text{more than } 18}"],
        [r"\boxed{18!}", r"\boxed{(18, 3)}", r"\boxed{\sin 18}", r"\boxed{18/N}", "It is minus 18"],
        ["The answer is 2, since 20 - 2 = 18.", "-18", "18.5", "1.18", "18,000", "The answer is 20 (not 18)"],
    ),
    "3.25": ([r"\boxed{3 1/4}", r"\boxed{3\frac{1}{4}}", "It is 3¼ cups.", "13/4", r"\boxed{3{,}25}"], [r"\boxed{3}"]),
    "-3.25": ([r"\boxed{-3 1/4}"], [r"\boxed{3 1/4}"]),
    "70000": (
        [r"\boxed{70\,000}", r"\boxed{70 000}", r"\boxed{70\ 000}", r"\boxed{70~000}", "70\u202f000", "7e4", "7万"],
        [r"\boxed{70}", "70.000"],
    ),
    r"70\,000": (["70000", r"\boxed{7 \times 10^4}", "70 thousand"], ["70"]),
    "125": (["125."], ["0,125"]),
    "0.25": (["25%", r"\boxed{25\%}", r"\boxed{\frac14}"], ["25"]),
    "12.5%": (["12.5", "0.125", "12.5 percent", r"\boxed{\frac{1}{8}}"], ["0.125%", "1250%"]),
    "1/3": ([r"\boxed{0.333333}", r"\boxed{0.\overline{3}}", "2/6", r"\frac{1}{3} \approx 0.33"], ["0.33"]),
    "3.14": ([r"\boxed{\pi \approx 3.14}"], [r"\boxed{\pi}"]),
    "0.0000001": (["1e-7", r"\boxed{10^{-7}}"], ["0.0000002", "0", r"\boxed{2 \times 10^{-7}}"]),
}
EXPRESSIONS = {
    r"\sqrt{2}": (
        [r"\boxed{\frac{2}{\sqrt2}}", r"The answer is $\sqrt{2}$, since $x^2 = 2$.", "It is √2.", "sqrt(2)"],
        [r"\boxed{-\sqrt{2}}", r"\boxed{2\sqrt{2}}", r"\boxed{1+\sqrt{2}}", r"It is 3, not $\sqrt{2}$.", "No idea."],
        [r"The answer is $1$ or $\sqrt{2}$."],
    ),
    r"\frac{\pi}{2}": (["π/2", r"\boxed{\dfrac{\pi}{2}\text{ radians}}"], [r"\boxed{\pi}"]),
    "x^2+2x+1": ([r"\boxed{(x+1)^2}", "So we get x² + 2x + 1."], [r"\boxed{(x-1)^2}"]),
    "2ab": ([r"\boxed{2ba}"], [r"\boxed{2t}", r"\boxed{2}"]),
    "(1, 2)": ([r"\boxed{\left(1,2\right)}", "The point is (1, 2)."], [r"\boxed{(2, 1)}", r"\boxed{[1, 2]}"]),
    "2, 3": ([r"\boxed{3, 2}", r"$\boxed{2}$ and $\boxed{3}$", "Answer: x = 2 or x = 3"], [r"\boxed{3}"]),
    "2^{-100}": ([r"\boxed{\frac{1}{2^{100}}}"], [r"\boxed{2^{-99}}"]),
    r"\infty": (["It tends to ∞"], [r"\boxed{-\infty}"]),
    "3 1/4": (["3.25", "It is 3 1/4."], ["31/4"]),
    r"\begin{pmatrix}1\\2\end{pmatrix}": ([r"\boxed{\begin{bmatrix} 1 \\ 2 \end{bmatrix}}"], [r"\boxed{2}"]),
}
CHOICES = {
    "A": (
        ["A", "a", "Answer: A, not C", "The answer is A because B is a gas.", "Not C but A.", "I think it is (a)."],
        ["Answer: C, not A", "It is a trick: C", "A good guess is C.", "Answer: C) Vitamin A", "It is not A."],
        ["Answer: A or B", "B or A", "Answer: A, B", "The answer is a gas.", "C. Vitamin A", "C is correct, unlike A"],
        ["A) Argon\nB) Boron", "Answer: A) Argon or B) Boron", "Answer: A? No, C."],
    ),
    "C": (
        [
            *("Answer: C) Oxygen", "Answer: C, not A", "C) Oxygen", "**C. Oxygen**", r"\boxed{\text{(C) Oxygen}}"),
            *("Answer: (C)\nThe others are not.", "The correct option is C.", "A is wrong, and C is correct."),
            *(
                "答案\uff1aC。",
                "故选C",
                "A) no\nB) no\nC) yes\nSo I choose C.",
                "Answer: Oxygen (C)",
                "Answer: A. Wait, C.",
            ),
            *("Option C fits the data.", "Answer: C, A is a metal", "The answer to this question is C, a gas."),
        ],
        ["C++", "It is 5 °C", "Answer: Carbon", "Answer: B\nC is close.", "Neither B nor C", ""],
    ),
    "A, C": (["Answer: C and A", r"\boxed{AC}"], ["Answer: A or C", "Answer: C", "A, B, C"]),
}
TEXTS = {
    "北京": (
        ["北京。", "中国的首都是北京。", "答案\uff1a「北京」", "北京是中国的首都。"],
        ["不是北京。", "北京大学", "上海或北京"],
    ),
    "京": (["京"], ["北京"]),
    "paris": (
        [
            *("The capital is **Paris**.", "Answer: Paris, the capital of France", "Paris. It lies on the Seine."),
            *("Paris is the capital of France.", "It is Paris, not Lyon.", "Not Lyon, but Paris.", "“Paris”"),
            *("The answer is, of course, Paris.", "After the war, they moved to Paris.", "Answer: Paris (France)"),
            *("Many say Lyon. But it is Paris, on the Seine.", "The answer is Paris because of its size."),
        ],
        ["Parisian", "", "It is not Paris.", "Answer: Lyon, not Paris", "Lyon or Paris", "Answer: Paris or Lyon"],
        ["It is Lyon, south of Paris.", "Answer: Lyon (near Paris)", "Answer: Paris, Lyon, Nice", "Is it Paris?"],
        [
            "Some say it is Paris. But it is Lyon.",
            "Paris Hilton",
            "Answer: Lyon. Many prefer Paris.",
            "It is Lyon because it is smaller than Paris.",
        ],
    ),
    "New York": ([r"\boxed{\text{New York}}, I think", "new-york"], ["York"]),
    "Virginia": (["Virginia!"], ["West Virginia"]),
    "Einstein": (["It was Albert Einstein."], ["Einsteinium"]),
    "The Beatles": (["Beatles"], ["The Who"]),
    "Washington, D.C.": (["Washington DC"], ["Washington"]),
    "to be or not to be": (["To be, or not to be."], ["to be"]),
    "yes": (["Yes, it is.", "Answer: yes"], ["No, though many say yes.", "yes or no"]),
    "true": (["That is true."], ["That is not true."]),
    "C++": (["It is C++."], ["C", "C#"]),
    "12b": (["12b"], ["Room 12"]),
    "2024-01-05": (["It was on 2024-01-05."], ["2024-05-01", "2018"]),
    "3:45": (["At 3:45."], ["1:15", "3.45", "13:45"]),
    "5 cm": (["5cm", r"\boxed{5}", r"\boxed{5\text{ cm}}"], ["5 m", "2.5 cm", "-5 cm"]),
    r"5\text{ apples}": ([r"\boxed{5}", "5 apples"], ["6 apples"]),
    "?": (["?"], ["!"]),
}
HEADINGS = {
    "260": (["### Final Answer\nTogether, the 3 farmers have **260** sheep."], ["## Answer\n3\nof the 260"]),
    "18": (
        [
            "## Answer\n\n**Step 1:** She has 16 eggs.\n\n**Step 2:** 9 \u00d7 2 = 18\n\nShe makes **$18**.",
            *("## Answer\n\n1. Eggs left: 9\n2. She makes $18.", "**Answer:** She sells 9 eggs and makes **$18**."),
            *("## Answer\nShe makes **$18** from 9 eggs.", "**Answer:**\n\n**Step 1:** 9 eggs\nShe makes $18."),
            *("Maybe the answer is 9.\n## Final Answer\nIn 1 day she makes $18.", "Answer: 18, from **9** eggs"),
            *("The answer is not **20**, it is 18.", "Answer: She has 18 because she ate **3**."),
        ],
        ["Answer: She has 9 or **18**.", "Answer: She has **18** or 9.", "Answer: She sells 18 eggs for **$36**."],
    ),
    "B": (["A) no\nB) yes\n## Answer\n**B. It is the gas that we breathe**\nA is not."], ["## Answer\nA\nB is close."]),
    "Paris": (["Let me think.\n## Answer\nThe capital of France is Paris.\n\nIt lies on the Seine."],),
}
ASIDES = {
    "7": (
        [
            "The answer is 7.\n\nNote: if we rounded down, the answer would be 6.",
            *("The answer is **7**. A common wrong answer is 6.", "Answer: 7\nThe answer would be 6 if we rounded."),
            *("The answer is 6. Wait, the answer is 7.", "The answer is 6. Wait. If we count Tom, the answer is 7."),
            "The answer is 7. She actually has 9. If not, the answer would be 6.",
            *("If we round up, the answer is 7, in 2 steps.", "The answer is 6? No. That is why the answer is 7."),
        ],
        ["The answer is 7. Wait, the answer is 6.", "The answer is 6. If we rounded up, the answer would be 7."],
    ),
    "18": (["The answer is 18.\n\nTo verify the answer: 18 / 2 = 9."], ["Answer: 9\nCheck the answer: 9 * 2 = 18"]),
    "B": (
        [
            "The answer is B.\n\nIf X were true, the answer would be C.",
            "Answer: B\n\nExplanation: The correct option is the one that names the organelle.",
            *("Answer: B\n\nThis answer is consistent with the data.", "Answer: B\nThe answer is in the text."),
        ],
        ["Answer: B\nWait, the answer is C.", "Answer: B\nActually, the answer is none of these."],
    ),
    "Paris": (["Answer: Paris\n\nThis answer is well known."], ["Answer: Paris\nSorry, the answer is Lyon."]),
}
VARIABLES = {
    "x": ([r"\boxed{x}", "The answer is $x$."], [r"\boxed{x^2}", r"\boxed{|x|}", "The answer is $x^2$."]),
    "e": ([r"\boxed{e}", r"\boxed{e^1}"], [r"\boxed{e^2}", r"\boxed{1/e}", "Answer: 1/e"]),
    "n": ([r"\boxed{n}"], [r"\boxed{n-1}", r"\boxed{\frac{n}{2}}", r"\boxed{n!}", "The answer is n - 1."]),
    "i": ([r"\boxed{i}"], [r"\boxed{-i}", r"\boxed{1+i}", "The answer is -i."]),
    "c": ([r"\boxed{(c)\ x^2}", r"\boxed{C}", "Answer: c) 1/2"], [r"\boxed{c^2}"]),
    "C": (["Answer: C - 12 apples", r"\boxed{C: -1}"], [r"\boxed{C^2}"]),
}
WHOLE_BOXES = {
    "2": (
        [r"\boxed{2 cm}", r"\boxed{2cm}", r"\boxed{2\,m}", r"\boxed{2 eggs a day}", r"\boxed{2 (in total)}"],
        [r"\boxed{2(xy+1)}", r"\boxed{2 (x+1)}", r"\boxed{2 (1+3)}", r"\boxed{2\,xy}", r"\boxed{2 ab}", r"\boxed{2t}"],
        [r"\boxed{mn+2}", r"\boxed{2θ}", r"\boxed{∛2}", r"\boxed{ln 2}", r"\boxed{\operatorname{arctan} 2}"],
        ["The answer is the square root of 2.", "The answer is 2 squared."],
    ),
    "4": (
        ["The answer is 2 squared.", r"\boxed{xy = 4}", r"\boxed{∛64}", r"\boxed{4\text{ d}}"],
        [r"\boxed{4 \text{ or more}}"],
    ),
    "6": ([r"\boxed{2(3)}", r"\boxed{\log_2 64}", r"\boxed{6 US dollars}"], [r"\boxed{2 (1+3)}"]),
}
UNITS = {
    "5": ([r"\boxed{5 \text{ million}}", "The answer is $5 million.", "The answer is 5yrs"], ["Answer: 5,000,000"]),
    "5000000": ([r"\boxed{5 \text{ million}}", "The answer is $5 million."], ["5"]),
    "3": (["He has 3 hundred-dollar bills."], ["Answer: 3 million 500 thousand"]),
    "300": (["The answer is 300K", "3 hundred"], ["He has 3 hundred-dollar bills."]),
    "100": (["The answer is 100Pa"], ["The answer is 100xy"]),
    "2": (["The answer is 2mol"], ["Answer: 2 hours, 30 minutes", "Answer: 2, 3 are the roots"]),
    "10": (
        ["The answer is 10, and 5 are left over.", "The answer is 10 apples, 5 more than before."],
        ["The answer is 10, and 5.", "The answer is 10, or 5."],
    ),
}
NAMES = {
    "gpt-4": (["gpt-4", "The answer is GPT-4."], ["gpt-3", "-4"]),
    "utf-8": (["utf-8", "The encoding is UTF-8."], ["utf-16"]),
    "sha-1": (["Answer: sha-1"], ["Answer: sha-2"]),
    "top-10": (["Answer: top-10"], ["Answer: -10"]),
    "i/o": (["Answer: I/O"], ["Answer: O/I"]),
    "Who are you?": (["Who are you?", "Answer: Who are you?"], ["Who is he?"]),
}
TABLES = NUMBERS, EXPRESSIONS, CHOICES, TEXTS, HEADINGS, ASIDES, VARIABLES, WHOLE_BOXES, UNITS, NAMES


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given((st.text() | st.lists(st.sampled_from([*PIECES, "utf", "Who", "?"])).map("".join)).filter(str.strip))
def test_the_expected_answer_itself_is_right(expected):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("glmjax.evaluate.grading.answers.are_equal", lambda *_: False)
        assert grade(expected, expected)[1]


@pytest.mark.parametrize(("expected", "replies"), [case for table in TABLES for case in table.items()])
def test_verdicts(expected, replies):
    right, *wrong = replies
    verdicts = dict.fromkeys(right, True) | {reply: False for group in wrong for reply in group}
    assert {
        reply: found for reply, verdict in verdicts.items() if (found := grade(reply, expected))[1] != verdict
    } == {}


@pytest.mark.parametrize("text", ["0,125", "1 200", "3,5", "3E8", "1/0", "12b"])
def test_what_has_two_readings_is_no_number(text):
    assert as_number(text) is None


@pytest.mark.ci
@pytest.mark.parametrize("answer", ["9^{9^{9^9}}", "1E999999999"])
def test_an_endless_calculation_is_reported_and_the_next_is_graded(answer, monkeypatch, caplog):
    mathematics._stop(mathematics._worker())
    monkeypatch.setattr(mathematics, "_CPU_SECONDS", 0.5)
    assert grade(rf"\boxed{{{answer}}}", "2") == (answer, False) and "past the limit" in caplog.text
    monkeypatch.undo()
    assert grade(r"\boxed{\sqrt{4}}", "2")[1]


def test_an_expected_answer_that_cannot_be_read_is_reported(caplog):
    assert not grade(r"\boxed{2}", r"\frac{2}{")[1] and "math-verify fails" in caplog.text


def test_any_thread_may_grade():
    with ThreadPoolExecutor(3) as pool:
        verdicts = pool.map(lambda square: grade(rf"\boxed{{\sqrt{{{square}}}}}", "3")[1], range(7, 12))
    assert list(verdicts) == [False, False, True, False, False]


@pytest.mark.parametrize(
    "piece", [r"\boxed{", "<|begin_of_box|>", "answer is ", "answer to ", " ", "0", "1,", "\u0301\u0316"]
)
def test_a_reply_that_loops_is_wrong(piece):
    """At this length, quadratic time would be a hang."""
    reply = "1" + piece * (300_000 // len(piece)) + "5"
    assert [grade(reply, expected)[1] for expected in ("15", "B", "Paris")] == [False] * 3


def test_plain_answers_load_no_algebra():
    script = (
        "import subprocess, sys; from glmjax.evaluate.grading.answers import grade; "
        "subprocess.Popen = None; assert grade('It is 3.', '3')[1] and not grade('4', '3')[1]; "
        "assert not {'sympy', 'math_verify'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("text", "begins_in_reasoning", "parts"),
    [
        ("1</think>2", True, ("1", "2")),
        ("cut at 1", True, ("cut at 1", "")),
        ("<think>1</think>2", False, ("1", "2")),
        ("\n<think>cut at 1", False, ("cut at 1", "")),
        ("2", False, ("", "2")),
    ],
)
def test_reasoning_is_set_apart(text, begins_in_reasoning, parts):
    assert split_reasoning(text, begins_in_reasoning=begins_in_reasoning) == parts
