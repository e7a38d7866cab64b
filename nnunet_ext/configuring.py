"""Keeping a user's settings in a plans file, as flat `ext_` keys of a configuration.

The stock planner rewrites its configurations and cannot be told to keep these keys. So `configure` also leaves a copy
beside the plans and a mark in the configuration. Where the mark has gone, the copy applies.
"""

from pathlib import Path

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from .data.dataset import preprocessed_lock
from .errors import InputError
from .files import OUR_KEY, Json, read_json, write_json
from .settings import parse_assignments, with_defaults

PREFIX = "ext_"
_MARK = "nnunet_ext_configured"
_COPY = "ext_settings.json"


def method_of(configuration: Json) -> str:
    return "MoSE" if len(configuration["patch_size"]) == 2 else "DoDRep"


def resolved_configuration(plans: Json, name: str, folder: Path) -> Json:
    """Configuration `name` with all that it inherits. `folder` holds the plans file."""
    if name not in plans["configurations"]:
        raise InputError(
            f"{plans['plans_name']} has no configuration {name!r}. It has: {', '.join(plans['configurations'])}."
        )
    restored = {**plans, "configurations": _restored(plans, folder)}
    configuration: Json = PlansManager(restored).get_configuration(name).configuration
    return configuration


def chosen_settings(configuration: Json) -> Json:
    """What the user set in a resolved configuration. In our own plans, that includes hand edits of the stock keys."""
    chosen = {key.removeprefix(PREFIX): value for key, value in configuration.items() if key.startswith(PREFIX)}
    if OUR_KEY not in configuration:
        return chosen
    planned = configuration[OUR_KEY]["settings"]
    edited = {key: configuration[key] for key in ("batch_size", "patch_size", "spacing") if key in planned}
    if "slice_size" in planned:
        edited["slice_size"] = max(configuration["patch_size"])
    return {key: value for key, value in edited.items() if value != planned[key]} | chosen


def as_entries(settings: Json) -> Json:
    """The keys that hold `settings` in a configuration."""
    return {PREFIX + key: value for key, value in settings.items()} | {_MARK: True}


def configure(plans_file: Path, name: str, assignments: list[str]) -> tuple[str, Json]:
    """Apply `KEY=VALUE` texts to a configuration. Returns its method and all that the user has set in it."""
    plans, folder = read_json(plans_file), plans_file.parent
    method = method_of(resolved_configuration(plans, name, folder))
    changes = parse_assignments(method, assignments)
    plans["configurations"] = _restored(plans, folder)
    own = plans["configurations"][name]
    for key, value in as_entries(changes).items():
        own[key] = value
        if value is None and "inherits_from" not in own:  # in a child, null hides the parent's value
            del own[key]
    chosen = chosen_settings(resolved_configuration(plans, name, folder))
    with_defaults(method, chosen)
    if changes:
        copies = _copies(folder)
        copies.setdefault(plans["plans_name"], {})[name] = {k: v for k, v in own.items() if k.startswith(PREFIX)}
        with preprocessed_lock(folder):
            write_json(folder / _COPY, copies)
            write_json(plans_file, plans)
    return method, chosen


def _copies(folder: Path) -> Json:
    return dict(read_json(folder / _COPY)) if (folder / _COPY).is_file() else {}


def _restored(plans: Json, folder: Path) -> Json:
    copies = _copies(folder).get(plans["plans_name"], {})
    return {
        name: configuration if _MARK in configuration else copies.get(name, {}) | configuration
        for name, configuration in plans["configurations"].items()
    }
