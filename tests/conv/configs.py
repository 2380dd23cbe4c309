"""The models of the shipped configs that use the convolutional kernel, without data or a fit."""

from pkgutil import resolve_name

import yaml

from lit_pso.data import Column, Schema
from tests.shipped import ROOT


def _model_section(config):
    settings = yaml.safe_load(config.read_text())
    base = _model_section(config.parent / settings["base"]) if "base" in settings else {}
    own = settings.get("model", {})
    return base | own | {"init_args": base.get("init_args", {}) | own.get("init_args", {})}


CONFIGS = [
    config
    for config in sorted(ROOT.glob("configs/**/*.yaml"))
    if _model_section(config).get("class_path", "").endswith("ConvGP")
]


def built(config, shrink):
    """A config's model for CIFAR-10's images, with so many times fewer inducing points."""
    section = _model_section(config)
    kind, arguments = resolve_name(section["class_path"]), section["init_args"]
    if "likelihood" in arguments:
        arguments["likelihood"] = resolve_name(arguments["likelihood"]["class_path"])
    if "inducing" in arguments:
        arguments["inducing"] = [[n // shrink for n in layer] for layer in arguments["inducing"]]
    if kind.__name__ == "ConvGP":
        arguments["patches"] = kind(**arguments).patches // shrink
    model = kind(**arguments)
    model.schema = Schema([], [Column("label", list("0123456789"))], image_shape=[3, 32, 32])
    model.build(model.schema)
    return model
