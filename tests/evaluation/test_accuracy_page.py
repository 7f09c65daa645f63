"""bench/accuracy.py keeps a run's outcomes, and the accuracy page shows what they hold."""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from latentfuse.evaluation.run.folder import RunFolder

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(tmp_path):
    spec = spec_from_file_location("accuracy", ROOT / "bench/accuracy.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    module.PAGE = tmp_path / "accuracy.md"  # charts are saved beside it
    return module


def test_the_page_is_up_to_date(script):
    page = (ROOT / "docs/accuracy.md").read_text("utf-8")
    assert "<!-- table" in page and script.rebuilt(page) == page


def test_pieces_of_a_run_add_up_to_one_table_and_keep_no_text(script, tmp_path, run):
    script.OUTCOMES, records = tmp_path / "outcomes", []

    def add(piece, tokens):
        run.folder = tmp_path / piece
        assert run("--method", "cot", "--range", piece, "--max-new-tokens", tokens) == 0
        script.add("study/cot", RunFolder(run.folder / "cot"))
        records.extend(run.records("cot"))

    add("0:2", "3")
    add("2:5", "3")
    right, tokens = (sum(it[name] for it in records) / 5 for name in ("correct", "generated_tokens"))
    table = script.rebuilt("<!-- table study cot accuracy,tokens -->\n")
    assert "Accuracy on 5," in table and f"| `cot` | {100 * right:.1f} [" in table and f"| {tokens:.0f} |" in table
    stored = (script.OUTCOMES / "study/cot.jsonl").read_text()
    assert not any(it["question"][:20] in stored for it in records)
    with pytest.raises(SystemExit, match="other settings"):
        add("5:6", "4")
    assert (script.OUTCOMES / "study/cot.jsonl").read_text() == stored
