"""A raw nnU-Net data set: where it is, what its dataset.json says, and which files make each case."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock, FileLock
from nnunetv2 import paths
from nnunetv2.utilities.dataset_name_id_conversion import find_candidate_datasets, maybe_convert_to_dataset_name
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from ..errors import InputError
from ..files import Json, read_json
from .tasks import TaskTable


def nnunet_folder(variable: str) -> Path:
    """The folder that `nnUNet_raw`, `nnUNet_preprocessed` or `nnUNet_results` names."""
    if not getattr(paths, variable).is_set():
        raise InputError(f"The environment variable {variable} is not set. Set it to a folder, as nnU-Net requires.")
    return Path(getattr(paths, variable))


def dataset_name(name_or_id: str | int) -> str:
    try:
        return str(maybe_convert_to_dataset_name(name_or_id))
    except (RuntimeError, ValueError) as error:
        raise InputError(str(error)) from error


def new_dataset_folder(name: str) -> Path:
    """Where a data set called `name` goes, if nnU-Net would accept the name."""
    if not (match := re.fullmatch(r"Dataset(\d{3})_[\w.-]+", name)):
        raise InputError(f"{name!r} is not a data set name. Write it like Dataset904_Hippocampus.")
    if taken := [other for other in find_candidate_datasets(int(match[1])) if other != name]:
        raise InputError(f"The number {match[1]} already belongs to {taken[0]}. Choose another.")
    return nnunet_folder("nnUNet_raw") / name


def modalities(channel_names: list[str]) -> list[str]:
    """Equal for names that mean the same."""
    plain = (unicodedata.normalize("NFKC", name).strip(" .").casefold() for name in channel_names)
    return ["mri" if name == "mr" else name for name in plain]


def preprocessed_lock(folder: Path) -> BaseFileLock:
    """What we hold while writing to a data set's preprocessed `folder`. The system frees it if the holder is killed."""
    return FileLock(folder / ".ext.lock", is_singleton=True)


@dataclass(frozen=True)
class Case:
    name: str
    images: list[Path]
    label: Path


class RawDataset:
    """`content` stands in for the dataset.json in `folder`."""

    def __init__(self, folder: Path, content: Json | None = None) -> None:
        self.folder, self.name, source = folder, folder.name, folder / "dataset.json"
        self.json: Json = read_json(source) if content is None else content
        try:
            for key, kind in ("channel_names", dict), ("labels", dict), ("file_ending", str):
                if not isinstance(self.json, dict) or not isinstance(self.json.get(key), kind) or not self.json[key]:
                    raise InputError(f'"{key}" is missing or malformed. Write it as nnU-Net\'s data set format says.')
            if list(self.json["channel_names"]) != [str(number) for number in range(len(self.json["channel_names"]))]:
                raise InputError('"channel_names" must be numbered "0", "1" and so on, in order. Renumber it.')
            if not all(isinstance(name, str) and name.strip() for name in self.json["channel_names"].values()):
                raise InputError('A channel has no name. Write "CT" for CT, and any other name for the rest.')
            self.table = TaskTable.of(self.json, self.name)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        self.channels = [name.strip() for name in self.json["channel_names"].values()]
        self.file_ending: str = self.json["file_ending"]

    @classmethod
    def find(cls, name_or_id: str | int, content: Json | None = None) -> RawDataset:
        return cls(nnunet_folder("nnUNet_raw") / dataset_name(name_or_id), content)

    @property
    def preprocessed(self) -> Path:
        return nnunet_folder("nnUNet_preprocessed") / self.name

    def lock(self) -> BaseFileLock:
        return preprocessed_lock(self.preprocessed)

    @property
    def is_ct(self) -> list[bool]:
        return [modality == "ct" for modality in modalities(self.channels)]

    @cached_property
    def cases(self) -> list[Case]:
        """The training cases. Their files need not exist: reading them reports that."""
        if "dataset" in self.json:
            listed = {"dataset": {name: dict(files) for name, files in self.json["dataset"].items()}}
            files = get_filenames_of_train_images_and_targets(str(self.folder), listed)
            return [Case(name, list(map(Path, f["images"])), Path(f["label"])) for name, f in sorted(files.items())]
        # nnU-Net's own listing matches every case against every file.
        images, labels, ending = self.folder / "imagesTr", self.folder / "labelsTr", self.file_ending
        names = {
            match[1]
            for folder, pattern in ((images, r"([^.].*)_\d{4}"), (labels, r"([^.].*)"))
            for file in folder.glob("*")
            if (match := re.fullmatch(pattern + re.escape(ending), file.name))
        }
        if not names:
            raise InputError(f'{images} has no file like CASE_0000{ending}. Check the names and "file_ending".')

        def channel_files(name: str) -> list[Path]:
            first, *others = (images / f"{name}_{number:04d}{ending}" for number in range(len(self.channels)))
            return [first, *others] if any(map(Path.exists, others)) else [first]  # one picture may hold all colours

        return [Case(name, channel_files(name), labels / f"{name}{ending}") for name in sorted(names)]

    def own_splits(self) -> list[Json] | None:
        """The cross-validation splits that exist for this data set, wherever nnU-Net would look for them."""
        folders = [self.preprocessed, self.folder] if paths.nnUNet_preprocessed.is_set() else [self.folder]
        for file in (folder / "splits_final.json" for folder in folders):
            if file.is_file():
                splits = read_json(file)
                if not isinstance(splits, list) or not all(_is_split(split) for split in splits):
                    raise InputError(f'{file} is malformed. Write it as [{{"train": [...], "val": [...]}}, ...].')
                return splits
        return None


def _is_split(split: object) -> bool:
    return isinstance(split, dict) and all(isinstance(split.get(side), list) for side in ("train", "val"))
