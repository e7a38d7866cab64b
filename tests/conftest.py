import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)  # pytest-xdist fills the cores


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        torch.backends.cudnn.allow_tf32 = False
    return torch.device(request.param)


@pytest.fixture
def space(tmp_path, monkeypatch):
    """An empty nnU-Net workspace."""
    from workspace import Workspace

    return Workspace(tmp_path).enter(monkeypatch)


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    from workspace import Workspace, ext

    from nnunet_ext.data.phantoms import write_phantom_dataset

    with pytest.MonkeyPatch.context() as patch:
        space = Workspace(tmp_path_factory.mktemp("trained")).enter(patch)
        shape, body = (16, 32, 32), {"span_mm": (-150, 160)}
        space.dataset("Dataset001_Liver", {"liver": "liver", "cancer": "liver_tumour"}, range(6), shape, **body)
        space.dataset("Dataset002_Spleen", {"spleen": "spleen"}, range(10, 16), shape, **body)
        assert ext("merge", 1, 2, "-o", "Dataset003_Abdomen", "--nest", "liver=cancer") == 0
        space.plan(3, "DoDRep", "epochs=2 iterations=90 learning_rate=0.01 mirror=none foreground_share=0.5")
        space.dodrep = space.train(3, "DoDRep")
        space.plan(1, "MoSE", "epochs=2 iterations=150 learning_rate=0.002 expert_learning_rate=0.02 augmentation=none")
        space.mose = space.train(1, "MoSE")
    labels = {"liver": "liver", "cancer": "liver_tumour", "spleen": "spleen"}
    write_phantom_dataset(space.root / "test", labels, [100, 101], (21, 40, 36), (-150, 160), part="Ts")
    space.images, space.references = space.root / "test" / "imagesTs", space.root / "test" / "labelsTs"
    return space


@pytest.fixture
def trained(_trained, monkeypatch):
    """A workspace with the tiny models `mose` (liver, cancer) and `dodrep` (those and spleen), and two test scans."""
    return _trained.enter(monkeypatch)


@pytest.fixture(params=["mose", "dodrep"])
def model_folder(request, trained):
    return getattr(trained, request.param)


@pytest.fixture(scope="session", params=["mose", "dodrep"])
def onnx_export(request, _trained, tmp_path_factory):
    from workspace import ext

    folder = tmp_path_factory.mktemp("export")
    assert ext("export", "-m", getattr(_trained, request.param), "-o", folder, "--onnx") == 0
    return folder
