"""MoSE and DoDRepNet for nnU-Net v2. Imported at every interpreter start, so the API loads only on first use."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .errors import InputError
    from .inference.model import Model, Options, Prediction

__all__ = ["InputError", "Model", "Options", "Prediction"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .inference import model

    return getattr(model, name)
