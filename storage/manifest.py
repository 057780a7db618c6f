"""The file that says an artifact is finished, and what is in it. It is written last."""

from pydantic import BaseModel, ValidationError

from storage.store import Store
from submission.errors import SlipwayError
from submission.plan import ARTIFACT_FORMAT
from submission.spec import Profile, Role

MANIFEST = "slipway-manifest.json"


class FileRecord(BaseModel):
    size: int
    sha256: str


class Manifest(BaseModel):
    format: int = ARTIFACT_FORMAT
    commit: str
    profile: Profile
    role: Role = "model"
    files: dict[str, FileRecord]


def read_manifest(store: Store) -> Manifest | None:
    """None where no build has finished."""
    data = store.get(MANIFEST)
    try:
        return None if data is None else Manifest.model_validate_json(data)
    except ValidationError:
        raise SlipwayError(f"{MANIFEST} in {store.uri} is damaged. Build the artifact again.") from None
