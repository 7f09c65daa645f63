"""Keeps the outcomes of accuracy runs, and rebuilds the tables and charts of docs/accuracy.md from them.

python bench/accuracy.py add STUDY/NAME RUN/METHOD    # store a method's answers in outcomes/STUDY/NAME.jsonl
python bench/accuracy.py                              # rebuild the page

A file's first line has the run's settings, and each later line has one question's FIELDS, with no text. Adding
other questions under the same settings extends a file, so a long run can be made in pieces.

On the page, a comment says which table or chart follows it:

    <!-- table STUDY NAME,NAME,... COLUMN,COLUMN,... -->
    <!-- chart STUDY NAME,NAME,... FILE -->

Both cover the questions that all those names have, or with STUDY@N those from number N on. Differences are from the
first name.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentfuse.evaluation.report.charts import against_compute
from latentfuse.evaluation.report.comparison import VOTER
from latentfuse.evaluation.report.summary import Tally
from latentfuse.evaluation.report.tables import gigaflops, percent
from latentfuse.evaluation.run.folder import COMPUTE, RunFolder

OUTCOMES, PAGE = Path(__file__).with_name("outcomes"), Path(__file__).parents[1] / "docs" / "accuracy.md"
FIELDS = ("id", "correct", "status", "output_tokens", "generated_tokens", *COMPUTE, "elapsed", "rollouts", "samples")
SAMPLE = ("vote", "correct", "flops")


def read(path: Path) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    header, *rows = map(json.loads, path.read_text("utf-8").splitlines())
    return header, {row[0]: row for row in rows}


def add(name: str, folder: RunFolder) -> None:
    results, path = folder.results(), OUTCOMES / f"{name}.jsonl"
    header = {"fields": list(FIELDS), "method": results["method"]}
    for part in ("settings", "method_settings"):  # without what differs between pieces, or names a machine's folders
        header[part] = {key: it for key, it in results[part].items() if key not in ("questions", "memory")}
    stored, rows = read(path) if path.exists() else (header, {})
    if stored != header:
        raise SystemExit(f"{path} holds answers under other settings; give another name")
    for record in folder.records():
        samples = [[it[field] for field in SAMPLE] for it in record.get("samples", ())]
        record |= {"rollouts": record["trace"].get("rollouts"), "samples": samples}
        rows[record["id"]] = [record[field] for field in FIELDS]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(it, separators=(",", ":")) + "\n" for it in (header, *rows.values())), "utf-8")


@dataclass(frozen=True)
class Outcomes:
    """Stored outcomes, with as much of a run's folder as the report reads."""

    header: dict[str, Any]
    rows: list[list[Any]]

    def results(self) -> dict[str, Any]:
        return self.header | {"question_count": len(self.rows), "data": {"dataset": None}}

    def records(self) -> Iterator[dict[str, Any]]:
        for row in self.rows:
            record = dict(zip(self.header["fields"], row, strict=True))
            samples = [dict(zip(SAMPLE, it, strict=True)) for it in record["samples"]]
            yield record | {"samples": samples, "question": "", "choices": [], "seconds": 0, "phases": {}, "trace": {}}


def tallies(study: str, names: list[str]) -> list[Tally]:
    study, _, first = study.partition("@")
    files = {name: read(OUTCOMES / study / f"{name}.jsonl") for name in names}
    shared = sorted(set.intersection(*(set(rows) for _, rows in files.values())))
    shared = [it for it in shared if not first or int(it) >= int(first)]
    return [Tally([Outcomes(header, [rows[it] for it in shared])], name) for name, (header, rows) in files.items()]


def difference(own: Tally, others: list[Tally]) -> dict[str, str]:
    gain = own is not others[0] and own.against(others[0])
    return {
        f"Difference from `{others[0].label}`": percent(gain["difference"], gain["interval"], "+") if gain else "",
        "Fixed, broken": f"{gain['fixed']:.0f}, {gain['broken']:.0f}" if gain else "",
    }


def vote(own: Tally, others: list[Tally]) -> dict[str, str]:
    voter = next(it for it in others if it.results["method"] == VOTER)
    match = own not in (voter, others[0]) and own.at_equal_compute(voter)
    cell = f"needs {match['samples']:.1f} samples" if match else ""
    if match and "vote" in match:
        cell = f"{percent(match['difference'], match['interval'], '+')}, beside {match['samples']:.1f} samples"
    return {"Difference from a vote of equal compute": cell}


def stepped(own: Tally, others: list[Tally]) -> dict[str, str]:
    """How often it tried a second answer, where the baseline's was wrong and where it was right."""
    pairs = [*zip(own.folders[0].records(), others[0].folders[0].records(), strict=True)]
    cells = {}
    for word, right in (("wrong", False), ("right", True)):
        tries = [it["rollouts"] for it, baseline in pairs if it["rollouts"] and baseline["correct"] == right]
        cells[f"Steps on {word} answers"] = f"{sum(it > 1 for it in tries)} of {len(tries)}" if tries else ""
    return cells


def mean(title: str, total: str, show: Callable[[float], str]) -> Callable[[Tally, list[Tally]], dict[str, str]]:
    return lambda own, _: {title: show(own.totals[total] / len(own.seconds))}


COLUMNS = {
    "accuracy": lambda own, _: {f"Accuracy on {len(own.scores)}, %": percent(*own.accuracy(own.scores))},
    "difference": difference,
    "vote": vote,
    "stepped": stepped,
    "cut": lambda own, _: {"Cut off": str(own.statuses["truncated"])},
    "tokens": mean("Generated tokens", "generated_tokens", "{:,.0f}".format),
    "flops": mean("GFLOPs", "flops", gigaflops),
    "seconds": mean("Seconds", "elapsed", "{:.1f}".format),  # of the run's wall time, so only for whole pieces
    "rate": lambda own, _: {"Tokens a second": f"{own.totals['generated_tokens'] / own.totals['elapsed']:.0f}"},
}


def table(runs: list[Tally], columns: str) -> str:
    rows = [{"Run": f"`{it.label}`"} for it in runs]
    for name in columns.split(","):
        rows = [row | COLUMNS[name](it, runs) for row, it in zip(rows, runs, strict=True)]
    header, *lines = (f"| {' | '.join(cells)} |" for cells in (rows[0], *map(dict.values, rows)))
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])


def chart(runs: list[Tally], file: str) -> str:
    drawn = against_compute({it.label: it for it in runs})
    PAGE.with_name(file).write_bytes(drawn.draw("svg"))
    return f"![{drawn.title}]({file})"


def rebuilt(page: str) -> str:
    def block(match: re.Match[str]) -> str:
        comment, kind, study, names, rest = match.groups()
        return f"{comment}\n\n{(table if kind == 'table' else chart)(tallies(study, names.split(',')), rest)}\n"

    return re.sub(r"(<!-- (table|chart) (\S+) (\S+) (\S+) -->)\n(?:\n(?:[|!].*\n)+)?", block, page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    adding = parser.add_subparsers(dest="command").add_parser("add")
    adding.add_argument("name", metavar="STUDY/NAME")
    adding.add_argument("folder", metavar="RUN/METHOD", type=Path)
    arguments = parser.parse_args()
    if arguments.command:
        add(arguments.name, RunFolder(arguments.folder))
    else:
        PAGE.write_text(rebuilt(PAGE.read_text("utf-8")), "utf-8")
