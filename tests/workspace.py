"""nnU-Net's three folders in a temporary place, with phantom data sets and tiny networks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args, run_training

from nnunet_ext import registry
from nnunet_ext.cli.main import main
from nnunet_ext.data.phantoms import write_phantom_dataset

CPU = torch.device("cpu")
SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
TINY = {
    "MoSE": "sam_model=tiny sam_weights=random slice_size=64 experts=16 adapter_width=8 batch_size=2",
    "DoDRep": "base_features=8 max_features=16 stages=3 batch_size=2",
}
CONFIGURATION = {"MoSE": "2d", "DoDRep": "3d_fullres"}


class Workspace:
    def __init__(self, root):
        self.root = root
        self.raw, self.preprocessed, self.results = (root / name for name in ("raw", "preprocessed", "results"))
        self.environment = {f"nnUNet_{path.name}": str(path) for path in (self.raw, self.preprocessed, self.results)}
        self.environment |= {"nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1"}
        self.raw.mkdir(parents=True, exist_ok=True)

    def enter(self, monkeypatch):
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        return self

    def dataset(self, name, labels, seeds=range(5), shape=(12, 24, 24), **options):
        write_phantom_dataset(self.raw / name, labels, seeds, shape, **options)
        return self.raw / name

    def plan(self, number, method, settings="epochs=1 iterations=2"):
        """Our planner, then tiny settings. Returns the plans as a trainer will derive them."""
        registry.find(f"{method}Planner")(number).plan_experiment()
        self.configure(number, method, f"{TINY[method]} {settings}")
        return registry.find(f"{method}Planner")(number).plan_experiment()

    def configure(self, number, method, settings):
        assert ext("configure", number, CONFIGURATION[method], "-p", f"{method}Plans", *settings.split()) == 0

    def train(self, number, method, fold="all", trainer=None, device=CPU, **options):
        """In this process, through nnU-Net's own function. Returns the model folder."""
        names = CONFIGURATION[method], fold, trainer or f"{method}Trainer", f"{method}Plans"
        run_training(str(number), *names, device=device, **options)
        return self.model(number, method, trainer)

    def trainer(self, number, method, fold="all", trainer=None, **options):
        names = CONFIGURATION[method], fold, trainer or f"{method}Trainer", f"{method}Plans"
        return get_trainer_from_args(str(number), *names, device=CPU, **options)

    def model(self, number, method, trainer=None):
        (dataset,) = self.results.glob(f"Dataset{number:03d}_*")
        return dataset / f"{trainer or method + 'Trainer'}__{method}Plans__{CONFIGURATION[method]}"

    def command(self, *arguments, scripts=Path(sys.executable).parent, **options):
        """Start an installed command outside the checkout."""
        environment = os.environ | self.environment | options.pop("env", {})
        arguments = [str(scripts / arguments[0]), *map(str, arguments[1:])]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(arguments, cwd=self.root, env=environment, **output, **options)

    def run(self, *arguments, **options):
        process = self.command(*arguments, **options)
        output = process.communicate(timeout=400)[0]
        assert process.returncode == 0, output
        return output


def ext(*arguments):
    """`nnunet-ext`, in this process. Returns the exit status."""
    return main(list(map(str, arguments)))


def stock_predict(model, inputs, output, folds=("all",), device=CPU, **options):
    """nnU-Net's own predictor, in this process."""
    predictor = nnUNetPredictor(device=device, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), folds)
    files = [[str(file)] for file in sorted(inputs.glob("*_0000.*"))]
    output.mkdir(exist_ok=True)
    predictor.predict_from_files_sequential(files, str(output), **options)


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path)))


def dice(first, second):
    return 2 * np.sum(first & second) / (np.sum(first) + np.sum(second))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def reorient_file(path, code):
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(str(path)), code), str(path))
