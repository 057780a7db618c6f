"""The platform file's `serving` section, and everything that one predictor is told."""

from typing import Literal

from submission.model import Model
from submission.spec import Formatter, GenerationParams

CONFIG_VARIABLE = "SLIPWAY_PREDICTOR"
API_KEY_VARIABLE = "SLIPWAY_API_KEY"
REVISION_HEADER = "X-Slipway-Revision"


class Serving(Model):
    engine: Literal["embedded", "vllm"] = "embedded"
    aliases: tuple[str, ...] = ()


class PredictorConfig(Model):
    """Reaches `python -m serving` as JSON in `CONFIG_VARIABLE`, on both targets."""

    name: str
    model_name: str
    revision: str
    formatter: Formatter = Formatter()
    reward_formatter: Formatter = Formatter()
    generation_params: GenerationParams = GenerationParams()
    serving: Serving = Serving()
