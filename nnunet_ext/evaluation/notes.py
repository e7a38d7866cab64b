"""What a reader of the scores should know about how they came about."""

from collections.abc import Iterator, Sequence

from .scoring import Scorer
from .study import Run
from .summary import Summary


def notes_on(runs: Sequence[Run], scorer: Scorer, summary: Summary) -> list[str]:
    notes = [scorer.protocol.description, *(note for run in runs for note in _on_run(run, runs, scorer))]
    for cell, results in summary.results.items():
        if all(result.empty in ("reference", "both") for result in results):
            notes.append(f"No reference of {cell.site} holds {cell.structure}. Check its values, or give --label.")
    return list(dict.fromkeys(notes))


def _on_run(run: Run, runs: Sequence[Run], scorer: Scorer) -> Iterator[str]:
    for folder, matched in (run.site, [own for own, _ in run.pairs]), (run.method, [other for _, other in run.pairs]):
        names = {structure.name.casefold() for structure in matched}
        if left_out := [each.name for each in folder.legend.structures if each.name.casefold() not in names]:
            yield f"Not scored at {run.site.name}: {', '.join(left_out)} (in the legend of {folder.name})."
    used = {case for other in runs if other.method.path == run.method.path for case in other.site.masks}
    if spare := [case for case in run.method.masks if case not in used]:
        yield f"{run.method.path} has predictions without a reference: {len(spare)}, such as {spare[0]}."
    for structure in run.method.legend.structures:
        if rule := scorer.rules[run].describe(structure.name):
            yield f"Clean-up of {structure.name} for {run.method.name}: {rule}."
