"""A model's results folder, which its folds share: one set of plans, and no checkpoint lost to a new run."""

import shutil
import tempfile
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_ext.errors import InputError
from nnunet_ext.files import OUR_KEY, Json, copy_file, read_json, remove_unfinished, write_json
from nnunet_ext.settings import show

_SHARED_FILES = ("plans.json", "dataset.json", "dataset_fingerprint.json")


class FoldFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path.parent
        self._running = _running_lock(path)

    def claim(self) -> None:
        """Make this process the fold's only writer, until `release` or its end."""
        with self._model_lock():
            try:
                self._running.acquire()
            except Timeout:
                raise InputError(f"Another process is training {self.path}. Wait for it, or stop it.") from None
        for folder in self.path, self.path / "validation":
            remove_unfinished(folder)

    def release(self) -> None:
        self._running.release(force=True)

    def start_run(self, plans: Json, dataset_json: Json, fingerprint: Path) -> Path | None:
        """Record the plans of a new run. Returns where the fold's earlier run was moved, if it had one."""
        with self._model_lock():
            saved = self.model / "plans.json"
            if saved.is_file() and (differences := plan_differences(read_json(saved), plans)):
                siblings = [
                    fold.name for fold in sorted(self.model.glob("fold_*")) if fold != self.path and _in_use(fold)
                ]
                if siblings:
                    raise InputError(
                        f"The folds of {self.model} share one set of plans, and {', '.join(siblings)} had others: "
                        f"{'; '.join(differences.values())}. Undo the change, move that folder away, or train a "
                        'configuration of its own that "inherits_from" this one.'
                    )
            earlier = self._set_aside() if any(self.path.glob("checkpoint_*.pth")) else None
            write_json(saved, plans)
            write_json(self.model / "dataset.json", dataset_json)
            if fingerprint.is_file():
                copy_file(fingerprint, self.model / fingerprint.name)
            return earlier

    def _set_aside(self) -> Path:
        """The earlier run becomes a model folder of its own."""
        (self.model / "earlier_runs").mkdir(exist_ok=True)
        earlier = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y-%m-%d_%H%M%S}_", dir=self.model / "earlier_runs"))
        shutil.copymode(self.model, earlier)
        for file in filter(Path.is_file, (self.model / name for name in _SHARED_FILES)):
            copy_file(file, earlier / file.name)
        (earlier / self.path.name).mkdir()
        for item in *self.path.glob("validation"), *self.path.glob("progress.png"), *self.path.glob("checkpoint_*.pth"):
            item.rename(earlier / self.path.name / item.name)
        return earlier

    def _model_lock(self) -> FileLock:
        return FileLock(self.model / ".ext.lock")


def plan_differences(old: Json, new: Json) -> dict[str, str]:
    """What differs between two derived plans: for each setting, or else for "data" or "plans", a phrase."""
    (before,), (after,) = old["configurations"].values(), new["configurations"].values()
    was, now = before[OUR_KEY]["settings"], after[OUR_KEY]["settings"]
    if changed := {
        key: f"{key} was {show(was.get(key))}, now {show(now[key])}" for key in now if was.get(key) != now[key]
    }:
        return changed
    if before["data_identifier"] != after["data_identifier"]:
        return {"data": "the data set has changed"}
    return {} if before == after else {"plans": "the planner's choices have changed"}


def _running_lock(fold: Path) -> FileLock:
    return FileLock(fold / ".running.lock", blocking=False)


def _in_use(fold: Path) -> bool:
    try:
        with _running_lock(fold):
            return any(fold.glob("checkpoint_*.pth"))
    except Timeout:
        return True
