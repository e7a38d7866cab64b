"""segment-anything under a second name, so that `.sam.modeling` loads without that package's `__init__`.

It imports torchvision and with it torch's compiler, which takes seconds, and which the networks do not use.
"""

from importlib.util import find_spec

if (_spec := find_spec("segment_anything")) is None:
    raise ModuleNotFoundError("MoSE needs one more package. Run: pip install segment-anything")
__path__ = _spec.submodule_search_locations
