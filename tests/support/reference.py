"""The logits of stock transformers, and of the predictor."""

import numpy as np
import torch
import transformers

from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.engines.embedded.decoder import LimitedPrefixReuse
from serving.engines.embedded.factory import open_decoder
from submission.settings.serving import EmbeddedSettings
from tests.support.checkpoints import VOCABULARY

CONTEXT = 200
IDS = np.random.default_rng(0).integers(3, VOCABULARY, 70).tolist()


def stock(folder, dtype=torch.float32):
    """Logits by transformers, which here rounds no activations, as the embedded engine rounds none to 8 bits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")

    @torch.no_grad()
    def logits(ids):
        return model(torch.tensor([ids])).logits[0].float().numpy()

    logits([3])  # compressed-tensors sets itself up in the first call
    for module in model.modules():
        module.quantization_enabled = False
    return logits


def decoder_for(folder, context=CONTEXT):
    return open_decoder(EmbeddedSettings(threads=1), ArtifactCheckpoint(folder), context)


def served(folder, ids=IDS):
    decoder = decoder_for(folder)
    return decoder.prefill(decoder.new_cache(None, 0, len(ids)), 0, ids, "all")


def distance(ours, theirs):
    """At the median place, as a share of the logits' spread. At single places, rounding picks another expert."""
    return np.median(np.std(ours - theirs, axis=1)) / np.std(theirs)


def assert_agrees(decoder, expected):
    """Through a prompt in pieces, a reused prefix, and candidates that leave at different times."""

    def same(logits, wanted):
        np.testing.assert_allclose(logits, wanted, atol=3e-3)

    earlier = decoder.new_cache(None, 0, 50)
    assert len(decoder.prefill(earlier, 0, IDS[:19], "none")) == 0
    same(decoder.prefill(earlier, 19, IDS[19:37] + [5] * 13, "all")[:18], expected(IDS)[19:37])
    kept = decoder.reusable_tokens(earlier, 37, len(IDS)) if isinstance(decoder, LimitedPrefixReuse) else 37
    memory = decoder.new_cache(earlier, kept, len(IDS))
    same(decoder.prefill(memory, kept, IDS[kept:], "last"), expected(IDS)[-1:])
    step = decoder.start_decoding(memory, len(IDS), 6, 20)
    own = np.random.default_rng(1).integers(3, VOCABULARY, (6, 20)).tolist()
    wanted = [expected(IDS + tokens)[len(IDS) :] for tokens in own]
    for number, running in enumerate([[0, 1, 2, 3, 4, 5]] * 2 + [[1, 2, 5]] * 16 + [[2]] * 2):
        same(step(running, [own[row][number] for row in running]), [wanted[row][number] for row in running])
