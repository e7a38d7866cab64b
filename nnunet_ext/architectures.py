"""Building the network that a configuration describes. Only our own classes can be named."""

from importlib import import_module

from .errors import InputError
from .files import OUR_KEY, Json, require_known_format
from .kernels.network import TunedNetwork

CLASS_NAMES = {
    "MoSE": "nnunet_ext.mose.network.MoSE",
    "DoDRepNet": "nnunet_ext.dodrep.network.DoDRepNet",
    "FusedDoDRepNet": "nnunet_ext.dodrep.fusing.FusedDoDRepNet",
    "PartialLabelNet": "nnunet_ext.dodrep.partial_label.PartialLabelNet",
}


def describe_network(name: str, **arguments: object) -> Json:
    """The `architecture` entry of a configuration."""
    return {"network_class_name": CLASS_NAMES[name], "arch_kwargs": arguments, "_kw_requires_import": []}


def build_network(configuration: Json) -> TunedNetwork:
    """With random weights, and without any download."""
    name = configuration["architecture"]["network_class_name"]
    if name not in CLASS_NAMES.values() or OUR_KEY not in configuration:
        raise InputError(
            f"The plans name the network {name}, which is not nnunet-ext's. Use the plans saved in training."
        )
    require_known_format(configuration[OUR_KEY], "plans.json")
    module, _, attribute = name.rpartition(".")
    network: TunedNetwork = getattr(import_module(module), attribute)(**configuration["architecture"]["arch_kwargs"])
    return network
