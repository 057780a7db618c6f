"""The errors that the quantizer's own code tells apart."""

from submission.errors import RefusedError


class UnknownModelTypeError(RefusedError):
    """transformers has no architecture of the name that config.json gives."""
