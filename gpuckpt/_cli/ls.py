"""`gpuckpt ls`: a checkpoint's keys, or a run's steps. It reads no tensor."""

from collections.abc import Sequence
from math import prod
from typing import Any

import click

from .._core.graph import index_of, is_tensor
from .leaves import distinct, leaf_json, leaves, user_tensors
from .opening import Step, globs_argument, holds_another_format, matching, source_at, steps_at
from .output import (
    FAILED,
    OK,
    Line,
    counted,
    json_option,
    print_error,
    print_json,
    print_lines,
    size_text,
    table,
)
from .tree import flat_lines, ties, tree_lines


def _step_facts(step: Step) -> dict[str, Any]:
    facts: dict[str, Any] = {"step": step.number, "name": step.name, "path": step.path}
    if step.error:
        return facts | {"status": "unreadable", "error": step.error}
    if step.foreign:
        return facts | {"status": "unfinished" if step.foreign.unfinished else "another format"}
    if step.source is None:
        return facts | {"status": "another format" if holds_another_format(step.path) else "unfinished"}
    infos = user_tensors(step.source.graph)
    sizes = {"tensors": len(infos), "nbytes": sum(info.nbytes for info in infos)}
    created, nans = step.source.manifest.created, step.source.nan_keys(or_infinity=True)
    return facts | {"status": "finished", "created": created, **sizes, "nan": nans}


def _mark_divergence(steps: list[dict[str, Any]]) -> None:
    """For each key with NaN or infinity in the newest step, mark the last step in which it was finite."""
    # Imported late, here and below: it loads the manager, which listing one checkpoint does not need.
    from .._manager.divergence import last_finite

    finished = [facts for facts in steps if facts["status"] == "finished"]
    keys = finished[-1]["nan"] or () if finished else ()
    last = last_finite(keys, {facts["step"]: facts["nan"] for facts in finished})
    for facts in finished:
        facts["last_before_nan"] = last.get(facts["step"], [])


def _step_row(facts: dict[str, Any]) -> Line:
    from .._manager.divergence import some_keys

    name = facts["name"], "bold"
    if facts["status"] != "finished":
        return [name, (facts["status"], "red" if "error" in facts else "yellow")]
    texts = facts["created"], counted(facts["tensors"], "tensor"), size_text(facts["nbytes"])
    notes = {"NaN or infinity in": facts["nan"], "the last that is finite in": facts["last_before_nan"]}
    note = "; ".join(f"{words} {some_keys(keys)}" for words, keys in notes.items() if keys)
    return [name, *((text, "") for text in texts), (note, "yellow")]


def _list_steps(steps: list[dict[str, Any]], as_json: bool) -> int:
    _mark_divergence(steps)
    if as_json:
        print_json({"steps": steps})
    else:
        print_lines(table(list(map(_step_row, steps)), right={2, 3}))
    errors = [facts["error"] for facts in steps if "error" in facts]
    for error in errors:
        print_error(error)
    return FAILED if errors else OK


@click.command()
@click.argument("path")
@globs_argument
@click.option("--flat", is_flag=True, help="Print whole keys, and no tree.")
@json_option
def run(path: str, globs: Sequence[str], flat: bool, as_json: bool) -> int:
    """List keys with their shapes, dtypes and sizes; or a run's steps.

    PATH is a checkpoint of any format, or a run directory. Each GLOB chooses keys, and what lies below them.
    """
    steps = [] if globs or flat else list(map(_step_facts, steps_at(path)))
    if steps and not holds_another_format(path):
        return _list_steps(steps, as_json)
    source = source_at(path)
    graph, every = source.graph, leaves(source.graph)
    chosen = {key: every[key] for key in matching(source.path, every, globs)}
    infos = distinct(graph, (index_of(ref) for ref in chosen.values() if is_tensor(ref)))
    elements, nbytes = sum(prod(info.shape) for info in infos), sum(info.nbytes for info in infos)
    if as_json:
        entries = {key: leaf_json(graph, ref) for key, ref in chosen.items()}
        for key, first in ties(graph, chosen).items():
            entries[key]["tied_to"] = first
        totals = {"tensors": len(infos), "elements": elements, "nbytes": nbytes}
        print_json({"path": source.path, "format": source.format, **totals, "keys": entries})
    elif flat:
        print_lines(flat_lines(graph, chosen))
    else:
        total = f"{counted(len(infos), 'tensor')}, {counted(elements, 'element')}, {size_text(nbytes)}"
        print_lines([*tree_lines(graph, chosen), [(f"{total} in {source.path}", "bold")]])
    return OK
