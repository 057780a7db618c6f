"""The encoders in `families`. They differ in many details, so only both ends follow from the config."""

from quantize.architectures.config import Config
from quantize.architectures.description import LAYER, Slot
from quantize.architectures.families import ENCODERS
from quantize.tensors import Tensor


def encoder_slots(config: Config, stored: dict[str, Tensor]) -> list[Slot]:
    """The embeddings, the classifier, and for each layer what `stored` has of the first."""
    prefix, hidden = ENCODERS[config.model_type], config.size("hidden_size")
    table = "tok_embeddings" if config.model_type == "modernbert" else "word_embeddings"
    head = "classifier.out_proj.weight" if prefix in ("roberta", "electra") else "classifier.weight"
    slots = [
        Slot(f"{prefix}.embeddings.{table}.weight", (config.size("vocab_size"), config.size("embedding_size", hidden))),
        Slot(head, (config.labels, config.size("pooler_hidden_size", hidden))),
    ]
    for name, tensor in stored.items():
        if (match := LAYER.search(name)) and match[1] == "0":
            before, after = name[: match.start(1)], name[match.end(1) :]
            slots += [Slot(f"{before}{n}{after}", tensor.shape) for n in range(config.size("num_hidden_layers"))]
    return slots
