"""An adapter applied to the checkpoint of its base, from headers and configs."""

from dataclasses import dataclass
from functools import partial

from quantize.adapters.contents import Contents, read_contents
from quantize.adapters.modules import BaseModules
from quantize.adapters.plan import Plan, plan_merge
from quantize.adapters.settings import Settings
from quantize.adapters.source import Merged
from quantize.adapters.structure import add_biases, replicate_layers
from quantize.architectures.config import Config
from quantize.architectures.description import LAYER, Architecture, Slot
from quantize.matching import Matched
from quantize.tensors import shown
from submission.errors import RefusedError
from submission.spec import Role

_CLASSIFIER_WEIGHTS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_OTHER_TASKS = ("TOKEN_CLS", "QUESTION_ANS")


@dataclass(frozen=True)
class Adapter:
    source: Merged
    settings: Settings
    contents: Contents

    @classmethod
    def read(cls, source: Merged, role: Role) -> "Adapter":
        settings = Settings.read(source.adapter)
        contents = read_contents(source, settings)
        if (task := settings.document.get("task_type")) in _OTHER_TASKS:
            raise settings.refusal(f"has the task_type {task}, which is neither a chat model's nor a reward model's")
        heads = [copy.key for copy in contents.copies if copy.name in _CLASSIFIER_WEIGHTS]
        if heads and role == "model":
            raise settings.adapter_refusal(
                f"was trained as a classifier (it holds {shown(heads[0])}), so it is no chat model. "
                "Give it as reward_repo"
            )
        return cls(source, settings, contents)

    def apply(
        self, config: Config, matched: Matched, to_quantize: bool, thorough: bool
    ) -> tuple[Config, Matched, Plan]:
        """Return the merged model's config and tensors, and what must be computed for them."""
        if config.quantization:
            field = self.source.base_field
            raise RefusedError(f"{self.source.base.label} is already quantized. Name the original of it with {field}.")
        configure = partial(Config, config.label, role=config.role, to_quantize=to_quantize)
        config, matched = replicate_layers(self.settings, config, matched, configure)
        config, matched, starts = add_biases(self.settings, self.contents, config, matched, configure)
        base = BaseModules(self.source, config, matched, matched.architecture or _encoder_architecture(matched))
        return config, matched, plan_merge(self.source, self.settings, self.contents, base, starts, thorough)


def _encoder_architecture(matched: Matched) -> Architecture:
    """An encoder of the table has no description but its own tensors."""
    slots = tuple(
        Slot(name, tensor.shape, linear=len(tensor.shape) == 2 and bool(LAYER.search(name)))
        for name, tensor in matched.tensors.items()
    )
    return Architecture(slots, matched.embedding.partition(".")[0] + ".", matched.embedding, "", False, ())
