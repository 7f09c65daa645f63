"""The `latentfuse` command. Each command imports what it needs, so that help and errors come at once."""

from __future__ import annotations

import json
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from latentfuse.console import add_note, plural
from latentfuse.evaluation.data.examples import question_settings
from latentfuse.evaluation.data.layouts import MOST_CHARACTERS, require_short
from latentfuse.evaluation.settings import (
    DataSettings,
    EngineSettings,
    InputError,
    PromptSettings,
    RunSettings,
    SweepSettings,
)
from latentfuse.grid import build_grid
from latentfuse.methods import METHODS
from latentfuse.methods.latentevolve.store import summary
from latentfuse.methods.settings import suggestion
from latentfuse.methods.shared.preview import most_latents
from latentfuse.options import AmbiguousSetting, Parser, build_methods, setting_fields, settings_from
from latentfuse.question import Question

_RESUME = "Finished answers are stored, and the same command resumes."


def run(arguments: Namespace) -> int:
    """Compare methods on a set of questions. The same command again resumes."""
    from latentfuse.evaluation.run.plan import Run

    build = partial(build_methods, arguments.method, arguments.set)

    def plan(*settings: Any) -> Run:
        try:
            return Run(build(), *settings, former=build(former=True))
        except AmbiguousSetting as error:
            begun = Run(build(strict=False), *settings, former=build(strict=False, former=True))
            if not begun.has_answers(error.methods):  # a run that has begun has stored what was meant
                raise
            return begun

    return _carry_out(arguments, plan)


def sweep(arguments: Namespace) -> int:
    """Tune methods on the first questions, and compare the best settings on the rest. It resumes, as run does."""
    from latentfuse.evaluation.sweep import Sweep

    own = settings_from(arguments, SweepSettings)
    candidates = build_grid(f"{own.baseline},{arguments.method}", arguments.set, own.grid)
    return _carry_out(arguments, partial(Sweep, candidates, own.dev or 0), own.baseline)


def _carry_out(arguments: Namespace, plan: Callable[..., Any], baseline: str | None = None) -> int:
    """Makes a Run or a Sweep for each data set, completes them on one loaded model, and prints the report."""
    from latentfuse.evaluation.report.comparison import Report
    from latentfuse.evaluation.run.benchmarks import each_benchmark
    from latentfuse.evaluation.run.folder import method_paths
    from latentfuse.evaluation.run.plan import Loaded

    prompt, engine = settings_from(arguments, PromptSettings), settings_from(arguments, EngineSettings)
    data, settings = settings_from(arguments, DataSettings), settings_from(arguments, RunSettings)
    plans = [plan(questions, prompt, engine, own) for questions, own in each_benchmark(data, settings)]
    if settings.dry_run:
        for it in plans:
            it.preview()
        return 0
    for it in plans:
        it.check()
    try:
        with Loaded() as loaded:
            failures = sum(it.complete(loaded) for it in plans)
    except (KeyboardInterrupt, OSError) as error:
        if any(any(it.directory.glob("**/samples.jsonl")) for it in plans):
            add_note(error, _RESUME)
        raise
    if folders := [it.directory for it in plans if method_paths(it.directory)]:
        folders = [Path(settings.output_dir).expanduser()] if settings.output_dir and len(plans) > 1 else folders
        Report(folders, baseline).show()
        words = [*map(str, folders), *(["--baseline", baseline] if baseline not in (None, "cot") else [])]
        print(f"\nFor charts and each question's answers: latentfuse report {shlex.join(words)}")
    if failures:
        print(f"{failures:,} failed; each method's errors.jsonl says why. {_RESUME}", file=sys.stderr)
    return int(failures > 0)


def solve(arguments: Namespace) -> int:
    """Answer one question, printing the answer as it is written."""
    text = arguments.question
    if text is None and len(arguments.set) > 1:  # --set takes every word after it
        text = None if re.fullmatch(r"[\w.:-]+=\S*", arguments.set[-1]) else arguments.set.pop()
    text = sys.stdin.read(MOST_CHARACTERS + 1) if text == "-" else text or ""
    require_short(text)
    if not text.strip():
        raise InputError('the question is empty; write, for example, latentfuse solve "What is 6 times 7?"')
    method, *others = build_methods(arguments.method, arguments.set).values()
    if others:
        raise InputError(
            f"--method is {arguments.method}, but solve takes one method; `latentfuse run` compares several"
        )
    question = Question(text.strip(), **question_settings(settings_from(arguments, PromptSettings), DataSettings()))
    settings = settings_from(arguments, EngineSettings)

    from latentfuse.evaluation.run.worker import Worker

    engine = Worker(settings, question, latents=most_latents([method])).engine
    [(_, solution)] = engine.stream([question], method, on_text=lambda _, piece: print(piece, end="", flush=True))
    if isinstance(solution, Exception):
        raise solution
    print(flush=True)
    cut = ", cut off by --max-new-tokens" if solution.finish_reason == "length" else ""
    print(f"{plural(len(solution.token_ids), 'token')} in {solution.seconds:.2f} s{cut}", file=sys.stderr)
    return 0


def report(arguments: Namespace) -> int:
    """Print the tables of stored runs, and write them with charts and answers as one HTML page."""
    from latentfuse.evaluation.report.charts import save_figures
    from latentfuse.evaluation.report.comparison import Report
    from latentfuse.evaluation.report.export import FORMATS
    from latentfuse.evaluation.report.page import write_page

    comparison, page = Report(arguments.folders, arguments.baseline), arguments.html
    written = save_figures(comparison, arguments.figures) if arguments.figures else []
    if arguments.format:  # standard output then holds the tables alone
        print(FORMATS[arguments.format](comparison), end="")
        for warning in comparison.warnings():
            print(f"Warning: {warning}", file=sys.stderr)
    else:
        comparison.show()
        print()
        page = page or arguments.folders[0] / "report.html"
    if page:
        write_page(comparison, page)
    for path in [*written, page] if page else written:
        print(f"Wrote {path}", file=sys.stderr if arguments.format else sys.stdout)
    return 0


def grade(arguments: Namespace) -> int:
    """Grade a stored run again, with no model."""
    from latentfuse.evaluation.report.comparison import Report
    from latentfuse.evaluation.run.recording import grade_again

    print(f"{grade_again(arguments.folder):,} of the grades changed.")
    Report([arguments.folder]).show()
    return 0


def check(arguments: Namespace) -> int:
    """Compare the engine with transformers on this hardware."""
    settings = settings_from(arguments, EngineSettings)

    from latentfuse.evaluation.check import compare

    passed = True
    for finding in compare(**asdict(settings)):
        print(f"{'ok' if finding.passed else 'FAILED':6} {finding.name}: {finding.measured}", flush=True)
        passed &= finding.passed
    return int(not passed)


def memory(arguments: Namespace) -> int:
    """Describe a LatentEvolve memory as JSON: its backbone, size, nights and newest episodes."""
    print(json.dumps(summary(arguments.folder, arguments.newest), indent=2))
    return 0


def methods(_: Namespace) -> int:
    """List the methods, and the settings that --set takes."""
    for name, method in METHODS.items():
        print(name)
        for key, field in setting_fields(method).items():
            print(f"  {f'{key}={getattr(method(), key)}':26} {field.metadata.get('help', '')}")
    return 0


def _parsers() -> tuple[Parser, dict[str, Parser]]:
    top = Parser(prog="latentfuse", description="A fast engine for latent test-time scaling.")
    top.add_argument("--version", action="version", version=version("latentfuse"))
    commands = top.add_subparsers(title="commands", metavar="COMMAND")

    def add(command: Callable[[Namespace], int]) -> Parser:
        parser = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        parser.set_defaults(command=command)
        return parser

    for command, default, groups in (
        (run, "cot,ltpo", (RunSettings, DataSettings, PromptSettings, EngineSettings)),
        (sweep, "ltpo", (SweepSettings, RunSettings, DataSettings, PromptSettings, EngineSettings)),
        (solve, "ltpo", (PromptSettings, EngineSettings)),
    ):
        parser = add(command)
        parser.usage = "%(prog)s [options]" + (" question" if command is solve else "")
        names = f"{', '.join(METHODS)}, or your.module:Class (default: {default})"
        parser.add_argument("--method", default=default, metavar="NAME" if command is solve else "NAME,...", help=names)
        parser.add_argument(
            "--set",
            action="extend",
            nargs="+",
            default=[],
            metavar="KEY=VALUE",
            help="a method's setting, such as steps=20 or ltpo.steps=20; `latentfuse methods` lists them",
        )
        parser.add_argument("--config", metavar="FILE", help="options from a TOML or JSON file")
        for group in groups:
            parser.add_settings(group)
    commands.choices["solve"].add_argument(
        "question", nargs="?", help="the question, or - to read it from standard input"
    )
    parser = add(report)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="one run, or several to compare")
    parser.add_argument("--baseline", metavar="NAME", help="the method that differences are from (default: cot)")
    parser.add_argument("--html", type=Path, metavar="FILE", help="the page (default: report.html in the first DIR)")
    parser.add_argument("--format", choices=("csv", "markdown", "latex"), help="print tables for a paper, and no page")
    parser.add_argument("--figures", type=Path, metavar="DIR", help="save each chart there, as SVG and as PDF")
    add(grade).add_argument("folder", type=Path, metavar="DIR")
    add(check).add_settings(EngineSettings)
    parser = add(memory)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a memory, or the run that made one")
    parser.add_argument("--newest", type=int, default=5, metavar="N", help="episodes to show (default: 5)")
    add(methods)
    return top, commands.choices


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `latentfuse` command with these words, such as `["run", "--limit", "2"]`, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    top, commands = _parsers()
    try:
        if not words or words[0].startswith("-"):
            top.parse(words or ["--help"])
        if words[0] not in commands:
            raise InputError(f"unknown command {words[0]!r}; {suggestion(words[0], commands)}")
        arguments = commands[words[0]].parse(words[1:])
        return arguments.command(arguments)
    except KeyboardInterrupt as error:
        print("\nInterrupted.", *getattr(error, "__notes__", ()), file=sys.stderr)
        return 130
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        message = str(error) or type(error).__name__
        print(f"latentfuse: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
