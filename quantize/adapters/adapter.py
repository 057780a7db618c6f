"""Reads an adapter's config and tensor headers, and applies them to its base model's checkpoint."""

from dataclasses import dataclass

from quantize.adapters.config import AdapterConfig
from quantize.adapters.contents import AdapterTensors, read_contents
from quantize.adapters.planning.added_tensors import add_biases, replicate_layers
from quantize.adapters.planning.base_modules import BaseModules
from quantize.adapters.planning.planner import MergePlan, MergePlanner
from quantize.adapters.source import AdapterSource
from quantize.architectures.config import ModelConfig
from quantize.architectures.matching import MatchedTensors
from quantize.formats.tensors import brief
from storage.source import Source
from submission.errors import RefusedError
from submission.spec import Role

# The last layer of each kind of classifier head, whose rows are the labels.
CLASSIFIER_WEIGHTS = ("score.weight", "classifier.out_proj.weight", "classifier.weight")
_UNSUPPORTED_TASKS = ("TOKEN_CLS", "QUESTION_ANS")


@dataclass(frozen=True)
class Adapter:
    source: AdapterSource
    settings: AdapterConfig
    contents: AdapterTensors

    @classmethod
    def read(cls, source: Source, role: Role) -> "Adapter | None":
        """Returns the source's adapter, or None if the source is a whole model."""
        if not isinstance(source, AdapterSource):
            return None
        settings = AdapterConfig.read(source.adapter)
        contents = read_contents(source, settings)
        if (task := settings.document.get("task_type")) in _UNSUPPORTED_TASKS:
            raise settings.refusal(f"has the task_type {task}, which is neither a chat model's nor a reward model's")
        heads = [copy.key for copy in contents.copies if copy.name in CLASSIFIER_WEIGHTS]
        if heads and role == "model":
            raise settings.weights_error(
                f"was trained as a classifier (it holds {brief(heads[0])}), so it is no chat model. "
                "Give it as reward_repo"
            )
        return cls(source, settings, contents)

    def apply(
        self, config: ModelConfig, matched: MatchedTensors, compare_in_full: bool
    ) -> tuple[ModelConfig, MatchedTensors, MergePlan]:
        """Returns the merged model's config and tensors, and the plan for computing them."""
        if config.quantization:
            field = self.source.base_field
            raise RefusedError(f"{self.source.base.label} is already quantized. Name the original of it with {field}.")
        config, matched = replicate_layers(self.settings, config, matched)
        config, matched, new_biases = add_biases(self.settings, self.contents, config, matched)
        base = BaseModules(self.source, config, matched)
        return config, matched, MergePlanner(self.settings, self.contents, base, new_biases).plan(compare_in_full)
