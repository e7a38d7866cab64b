"""The stock commands as subprocesses, from a wheel in an environment of its own."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from workspace import TINY, read

from nnunet_ext import registry
from nnunet_ext.errors import InputError

ROOT, SCRIPTS = Path(__file__).resolve().parents[1], Path(sys.executable).parent
LOOKUP = "from nnunetv2.utilities.find_class_by_name import recursive_find_python_class as f; print(f.__module__)"


def pip(scripts, *arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", "--python", scripts / "python", *arguments], check=True)


def python(scripts, code):
    return subprocess.check_output([scripts / "python", "-c", code], cwd=scripts, text=True).strip()


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "runs", "demo", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


@pytest.fixture
def scripts(tmp_path):
    """An environment that sees our dependencies, but neither our code nor our start-up file."""
    venv.create(tmp_path / "environment")
    (site,) = (tmp_path / "environment").glob("lib/*/site-packages")
    dependencies = Path(sysconfig.get_path("purelib"))
    (site / "dependencies.pth").write_text(str(dependencies))
    shutil.copy(dependencies / "distutils-precedence.pth", site)  # setuptools' own start-up file
    return tmp_path / "environment" / "bin"


def test_both_methods_plan_train_and_predict_from_a_wheel(space, source, scripts):
    pip(scripts, "install", "--no-deps", "--no-build-isolation", "--ignore-installed", source)
    shutil.rmtree(source)
    assert str(scripts.parent) in python(scripts, "import nnunet_ext; print(nnunet_ext.__file__)")
    (installed,) = scripts.parent.glob("lib/*/site-packages/nnunet_ext")
    assert {p.parent.name for p in ROOT.glob("nnunet_ext/*/__init__.py")} <= {p.name for p in installed.iterdir()}
    images = space.dataset("Dataset001_Liver", {"liver": "liver"}, range(2)) / "imagesTr"

    def stock(command, *arguments):
        space.run("python", SCRIPTS / command, *arguments, scripts=scripts, env={"nnUNet_n_proc_DA": "1"})

    stock("nnUNetv2_plan_and_preprocess", "-d", 1, "-pl", "MoSEPlanner", "-npfp", 1)
    stock("nnUNetv2_plan_and_preprocess", "-d", 1, "--no_pp")
    for method, configuration, plans in ("MoSE", "2d", "MoSEPlans"), ("DoDRep", "3d_fullres", "nnUNetPlans"):
        settings = *TINY[method].split(), "epochs=1", "iterations=2"
        space.run("nnunet-ext", "configure", 1, configuration, "-p", plans, *settings, scripts=scripts)
        model = "-tr", f"{method}Trainer", "-p", plans, "-device", "cpu"
        stock("nnUNetv2_train", 1, configuration, "all", *model)
        stock(
            "nnUNetv2_predict",
            "-d",
            1,
            "-c",
            configuration,
            "-f",
            "all",
            *model,
            "-i",
            images,
            "-o",
            method,
            "-npp",
            1,
            "-nps",
            1,
        )
        assert read(space.root / method / "case_001.nii.gz").shape == (12, 24, 24)


def test_an_editable_install_registers_and_uninstalling_leaves_nothing(source, scripts):
    pip(scripts, "install", "--no-deps", "--no-build-isolation", "--ignore-installed", "-e", source)
    assert python(scripts, LOOKUP) == "nnunet_ext.registry"
    assert python(scripts, "import nnunet_ext.trainers as t; print(t.__file__)") == str(source / "trainers/__init__.py")
    pip(scripts, "uninstall", "-y", "nnunet-ext")
    assert python(scripts, LOOKUP) == "nnunetv2.utilities.find_class_by_name"
    assert not list(scripts.parent.glob("lib/*/site-packages/*nnunet*"))


def test_start_up_and_help_import_nothing_heavy():
    code = """
import contextlib, io, sys
from nnunet_ext.cli.main import COMMANDS, main
for arguments in [], *([name] for name in COMMANDS):
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        main([*arguments, "--help"])
print({"torch", "numpy", "nnunetv2"} & set(sys.modules))
"""
    assert python(SCRIPTS, code) == "set()"


def test_stock_names_resolve_as_before():
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find

    assert find("nnUNetTrainer") is nnUNetTrainer
    assert find("MoSETrainer").__module__ == "nnunet_ext.trainers.mose"
    assert all(registry.find(name).__name__ == name for name in registry.MODULE_OF)


@pytest.mark.parametrize("version", ["2.6.2", "2.9.0"])
def test_an_unsupported_nnunet_gets_a_clear_message(version, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    with pytest.raises(InputError, match=f"nnU-Net {version}. Run: pip install 'nnunetv2>=") as raised:
        registry.find("MoSETrainer")
    assert str(raised.value).split("'")[1] in (ROOT / "setup.cfg").read_text()


def test_predicting_does_not_import_torchs_compiler(trained, model_folder):
    """It takes as long as torch itself."""
    code = f"""
import sys, nnunet_ext
nnunet_ext.Model({str(model_folder)!r}, device="cpu").predict({str(trained.images / "case_100_0000.nii.gz")!r})
print("torch._dynamo" in sys.modules)
"""
    assert python(SCRIPTS, code) == "False"
