"""The model card: what a person who is handed a model should know about it."""

import math
import re
import statistics
from importlib.metadata import version

from ..data.tasks import Structure, TaskTable
from ..files import read_json
from ..inference.stored import StoredModel


def model_card(source: StoredModel, table: TaskTable) -> str:
    """Markdown, for the structures in `table`."""
    training, configuration = source.ours["training"], source.configuration
    settings, grid = source.ours["settings"], " x ".join(f"{mm:.3g}" for mm in configuration["spacing"])
    facts = {
        "Trainer": _text(source.checkpoint(source.folds[0])["trainer_name"]),
        "Folds": ", ".join(source.folds),
        "Modality": _text(", ".join(source.channels)),
        "Spacing": f"{grid} mm" + (" (typical: slices are resized)" if len(configuration["spacing"]) == 2 else ""),
        "Training data": f"{training['cases']} scans, {_span(training['scan_length_mm'])} mm long",
        "Training length": f"{settings['epochs'] * settings['iterations']} steps of {settings['batch_size']}",
        "Versions": ", ".join(f"{package} {version(package)}" for package in ("nnunet-ext", "nnunetv2", "torch")),
    }
    lines = [f"# {_text(source.plans['dataset_name'])}", "", *(f"- {name}: {fact}" for name, fact in facts.items())]
    lines += ["", "| Task | Structure | Value | Volume in training (mL) | Validation Dice |", "|---|---|---|---|---|"]
    trained = {structure.name: structure for structure in source.table.structures}
    for task, indices in table.tasks.items():
        for structure in (table.structures[index] for index in indices):
            volumes, dice = _span(training["volumes_ml"][structure.name]), _dice(source, trained[structure.name])
            lines.append(f"| {_text(task)} | {_text(structure.name)} | {structure.value} | {volumes} | {dice} |")
    return "\n".join(lines) + "\n"


def _dice(source: StoredModel, structure: Structure) -> str:
    """Over the held-out cases of the numbered folds. Fold `all` has none."""
    files = (source.folder / f"fold_{fold}" / "validation" / "summary.json" for fold in source.folds if fold != "all")
    cases = [case["metrics"] for file in files if file.is_file() for case in read_json(file)["metric_per_case"]]
    scores = [case.get(str(structure.summary_key), {}).get("Dice", math.nan) for case in cases]
    defined = [score for score in scores if not math.isnan(score)]
    return f"{statistics.mean(defined):.3f} on {len(defined)} cases" if defined else "not measured"


def _span(bounds: list[float]) -> str:
    return f"{bounds[0]:g} to {bounds[1]:g}"


def _text(words: str) -> str:
    """Users' words, with nothing that Markdown would act on."""
    return re.sub(r"[\\`*\[\]<>|&]|(?<!\w)_", lambda match: f"&#{ord(match[0])};", " ".join(words.split()))
