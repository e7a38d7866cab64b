"""The folders of masks that the user named: sites with references, and methods' predictions."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..data.scans import FILE_ENDINGS, split_ending
from ..data.tasks import task_name
from ..errors import InputError
from ..files import read_json
from .legends import Legend


@dataclass(frozen=True, eq=False)
class Folder:
    name: str
    """Of the site or the method."""
    path: Path
    masks: dict[str, Path]
    """By case."""
    legend: Legend


def split_name(option: str) -> tuple[str, str]:
    """`NAME=FOLDER` as its two parts. The name is empty if there is none."""
    name, separator, path = option.partition("=")
    return (name, path) if separator and "/" not in name and not Path(option).exists() else ("", option)


def reference_folder(option: str) -> Folder:
    name, text = split_name(option)
    path = Path(text).resolve()
    is_part_of_dataset = path.name.lower().startswith(("labels", "gt_segmentations"))
    default = task_name(path.parent.name if is_part_of_dataset else path.name)
    return _folder(name or default, Path(text), [path, path.parent])


def prediction_folder(option: str, site: str) -> Folder:
    """`{site}` in the path stands for the site's name. Folders like `mose_seed0` are runs of the method `mose`."""
    name, text = split_name(option)
    own_name = next((part for part in reversed(Path(text).resolve().parts) if "{site}" not in part), "")
    path = Path(text.replace("{site}", site))
    return _folder(name or re.sub(r"(?i)(?<=.)[-_.]seed[-_]?\d+$", "", own_name), path, [path])


def find_scan(site: Folder, case: str, images: Path | None) -> Path | None:
    """The first channel of `case`, in `images` or else in the imagesTs beside labelsTs."""
    path = site.path.resolve()
    if images is None and not path.name.startswith("labels"):
        return None
    folder = images or path.with_name(path.name.replace("labels", "images", 1))
    endings = (*FILE_ENDINGS, site.masks[case].suffix)
    files = (folder / f"{case}{channel}{ending}" for channel in ("_0000", "") for ending in endings)
    return next(filter(Path.is_file, files), None)


def _folder(name: str, path: Path, legend_places: list[Path]) -> Folder:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give the folder that holds the masks.")
    dataset_json = next(filter(Path.is_file, (place / "dataset.json" for place in legend_places)), None)
    legend = Legend.of(dataset_json)
    own_ending = read_json(dataset_json).get("file_ending") if dataset_json else None
    masks: dict[str, Path] = {}
    for file in sorted(path.iterdir()):
        case, ending = split_ending(file)
        if file.name.startswith(".") or file.is_dir() or not (ending or file.suffix == own_ending):
            continue
        case = case if ending else file.stem
        if masks.setdefault(case, file) != file:
            raise InputError(f"{masks[case]} and {file.name} are both masks of case {case}. Move one away.")
    if not masks:
        raise InputError(
            f"{path} holds no masks ({', '.join(FILE_ENDINGS)}). Give the folder that does, like labelsTs."
        )
    return Folder(name, path, masks, legend)
