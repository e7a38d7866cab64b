"""From whatever plans a trainer was given to the plans, preprocessed data and splits of its run."""

from functools import cached_property
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext import registry
from nnunet_ext.configuring import chosen_settings, method_of, resolved_configuration
from nnunet_ext.data.dataset import nnunet_folder
from nnunet_ext.data.preprocessing import CanonicalPreprocessor
from nnunet_ext.data.splits import make_splits
from nnunet_ext.errors import InputError
from nnunet_ext.files import OUR_KEY, Json, write_json

from .results import plan_differences


class RunPlanner:
    def __init__(self, planner_name: str, plans: Json, name: str, dataset_json: Json) -> None:
        self.planner_class, self.given, self.name, self.dataset_json = (
            registry.find(planner_name),
            plans,
            name,
            dataset_json,
        )
        self.folder = nnunet_folder("nnUNet_preprocessed") / plans["dataset_name"]
        configuration, usual = resolved_configuration(plans, name, self.folder), self.planner_class.configuration_name
        if method_of(configuration) != self.planner_class.method or configuration.keys() & {
            "next_stage",
            "previous_stage",
        }:
            raise InputError(
                f"This trainer cannot use {name}. Train {usual}, or a configuration that inherits from it."
            )
        self.chosen = chosen_settings(configuration)

    @cached_property
    def planner(self) -> Any:
        names = {"plans_name": self.given["plans_name"], "dataset_json": self.dataset_json}
        return self.planner_class(self.given["dataset_name"], **names)

    @cached_property
    def derived(self) -> Json:
        """What our planner makes of today's data and settings, under the given plans' and configuration's names."""
        return dict(self.planner.derive(self.chosen, self.name))

    @property
    def model_json(self) -> Json:
        """The dataset.json that goes with the model, and from there into every prediction folder: it names no case."""
        content = {key: value for key, value in self.dataset_json.items() if key != "dataset"}
        if OUR_KEY in content:
            content[OUR_KEY] = {key: value for key, value in content[OUR_KEY].items() if key != "cases"}
        return content

    def prepare(self, saved_plans: Json | None, fold: int | str) -> None:
        """Make sure that the preprocessed data and the splits exist."""
        plans = PlansManager(saved_plans or self.derived)
        configuration = plans.get_configuration(self.name)
        if not (self.folder / configuration.data_identifier).is_dir():
            if configuration.data_identifier != self.derived["configurations"][self.name]["data_identifier"]:
                raise InputError(
                    f"This run's data, {self.folder / configuration.data_identifier}, is gone, and the data set or its "
                    "settings have changed since. Restore them, or start a new run."
                )
            CanonicalPreprocessor().ensure(self.planner.raw, plans, configuration)
        if fold != "all" and not (splits_file := self.folder / "splits_final.json").is_file():
            with self.planner.raw.lock():
                scans = {case: facts.scan for case, facts in self.planner.facts.items()}
                write_json(splits_file, self.planner.raw.own_splits() or make_splits(scans, self.planner.table))

    def changes_since(self, saved_plans: Json) -> list[str]:
        """Phrases for what has changed since a run began. Raises if the settings now describe another network."""
        differences = plan_differences(saved_plans, self.derived)
        saved, derived = (plans["configurations"][self.name] for plans in (saved_plans, self.derived))
        if "optimizer" in differences or _network(saved) != _network(derived):
            raise InputError(
                f"The settings no longer fit the checkpoint: {'; '.join(differences.values())}. Undo that to continue, "
                "or leave out --c to start a new run."
            )
        return list(differences.values())


def _network(configuration: Json) -> Json:
    return {**configuration["architecture"]["arch_kwargs"], "float32": None}
