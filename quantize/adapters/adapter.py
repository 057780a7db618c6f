"""Reads an adapter's config and tensor headers, and applies them to its base model's checkpoint."""

from dataclasses import dataclass
from functools import partial

from quantize.adapters.config import AdapterConfig
from quantize.adapters.contents import AdapterTensors, read_contents
from quantize.adapters.planning.added_tensors import add_biases, replicate_layers
from quantize.adapters.planning.base_modules import BaseModules
from quantize.adapters.planning.planner import MergePlan, MergePlanner
from quantize.adapters.source import AdapterSource
from quantize.architectures.config import ModelConfig
from quantize.architectures.description import LAYER, Architecture, Slot
from quantize.architectures.matching import MatchedTensors
from quantize.formats.tensors import brief
from storage.source import Source
from submission.errors import RefusedError
from submission.spec import Role

_CLASSIFIER_WEIGHTS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_OTHER_TASKS = ("TOKEN_CLS", "QUESTION_ANS")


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
        if (task := settings.document.get("task_type")) in _OTHER_TASKS:
            raise settings.refusal(f"has the task_type {task}, which is neither a chat model's nor a reward model's")
        heads = [copy.key for copy in contents.copies if copy.name in _CLASSIFIER_WEIGHTS]
        if heads and role == "model":
            raise settings.weights_error(
                f"was trained as a classifier (it holds {brief(heads[0])}), so it is no chat model. "
                "Give it as reward_repo"
            )
        return cls(source, settings, contents)

    def apply(
        self, config: ModelConfig, matched: MatchedTensors, to_quantize: bool, thorough: bool
    ) -> tuple[ModelConfig, MatchedTensors, MergePlan]:
        """Returns the merged model's config and tensors, and the plan for computing them."""
        if config.quantization:
            field = self.source.base_field
            raise RefusedError(f"{self.source.base.label} is already quantized. Name the original of it with {field}.")
        configure = partial(ModelConfig, config.label, role=config.role, to_quantize=to_quantize)
        config, matched = replicate_layers(self.settings, config, matched, configure)
        config, matched, starts = add_biases(self.settings, self.contents, config, matched, configure)
        base = BaseModules(self.source, config, matched, matched.architecture or _encoder_architecture(matched))
        return config, matched, MergePlanner(self.source, self.settings, self.contents, base, starts).plan(thorough)


def _encoder_architecture(matched: MatchedTensors) -> Architecture:
    """Derives an encoder's architecture from its stored tensors, since the table does not describe its layers."""
    slots = tuple(
        Slot(name, tensor.shape, linear=len(tensor.shape) == 2 and bool(LAYER.search(name)))
        for name, tensor in matched.tensors.items()
    )
    return Architecture(slots, matched.embedding.partition(".")[0] + ".", matched.embedding, "", False, ())
