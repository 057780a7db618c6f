"""An artifact's manifest, which lists its files with checksums. It is written last, so it marks a finished build."""

from pathlib import Path
from typing import IO, Annotated

from pydantic import BaseModel, Field, ValidationError
from xxhash import xxh3_128

from storage.objects import Store
from submission.base_model import omitted_if
from submission.errors import SlipwayError
from submission.plan import ARTIFACT_FORMAT, build_digest
from submission.spec import Profile, Role

MANIFEST = "slipway-manifest.json"
# The prefix of a running build's working files, among them its `BuildClaim`.
WORK_PREFIX = ".slipway-build/"
CLAIM_KEY = f"{WORK_PREFIX}claim.json"

# Readers use these names as paths in a local folder, so a name must not lead out of that folder.
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]

_BLOCK = 2**18


class ArtifactOutline(BaseModel):
    """The layout of an unfinished artifact, with which an engine loads each shard as soon as it is built."""

    # The text of config.json, and the shard of each tensor.
    config: str
    shards: dict[str, FileName]
    size: int


class BuildClaim(BaseModel):
    """The files that a build may write, stored before the first of them."""

    names: list[FileName]
    outline: ArtifactOutline | None = omitted_if(None)


def claimed_names(store: Store) -> list[str]:
    try:
        return BuildClaim.model_validate_json(store.get(CLAIM_KEY) or b"").names
    except ValidationError:
        return []


def remove_artifact(store: Store) -> None:
    """Removes a finished or unfinished artifact. Uploads are aborted by name, since a listing may omit them."""
    store.abort_uploads(claimed_names(store))
    store.clear()


class FileRecord(BaseModel):
    size: int
    # XXH3-128, as `xxhsum -H2` prints it. It guards against damage: whoever can forge a file can rewrite the manifest.
    xxh128: str

    @classmethod
    def from_bytes(cls, data: bytes) -> "FileRecord":
        return cls(size=len(data), xxh128=xxh3_128(data).hexdigest())

    @classmethod
    def from_stream(cls, stream: IO[bytes]) -> "FileRecord":
        size, checksum = 0, xxh3_128()
        while block := stream.read(_BLOCK):
            size += len(block)
            checksum.update(block)
        return cls(size=size, xxh128=checksum.hexdigest())


class TensorError(BaseModel):
    """A tensor's quantization error: the norm of the change, divided by the norm of the tensor."""

    tensor: str
    relative_error: float


class Manifest(BaseModel):
    format: int = ARTIFACT_FORMAT
    commit: str
    profile: Profile
    role: Role = "model"
    # The commit of the base model, if `commit` is an adapter's.
    base_commit: str | None = omitted_if(None)
    subfolder: str = omitted_if("")
    base_subfolder: str = omitted_if("")
    # The version of the rules that made these weights, and the highest version that the builder knew.
    merge_version: int = omitted_if(1)
    builder_version: int = omitted_if(1)
    # True if it holds only a LoRA, which an engine applies to the artifact of its base.
    unmerged: bool = omitted_if(False)
    # None if nothing was quantized.
    worst_error: TensorError | None = None
    files: dict[FileName, FileRecord]

    @property
    def digest(self) -> str:
        inputs = {
            "commit",
            "profile",
            "role",
            "base_commit",
            "subfolder",
            "base_subfolder",
            "merge_version",
            "unmerged",
        }
        return build_digest(**{name: getattr(self, name) for name in inputs})

    @property
    def size(self) -> int:
        return sum(record.size for record in self.files.values())


def parse_manifest(data: bytes) -> Manifest | None:
    try:
        return Manifest.model_validate_json(data)
    except ValidationError:
        return None


def read_manifest(store: Store) -> Manifest | None:
    """Returns the manifest, or None if no build has finished."""
    if (data := store.get(MANIFEST)) is None:
        return None
    if manifest := parse_manifest(data):
        return manifest
    raise SlipwayError(f"{MANIFEST} in {store.uri} is damaged. Build the artifact again.")


def find_damage(store: Store) -> str | None:
    """Describes an artifact's missing or wrong-sized files, or returns None if it is intact. Reads no weights."""
    if (data := store.get(MANIFEST)) is None:
        return f"{MANIFEST} is missing"
    if not (manifest := parse_manifest(data)):
        return f"{MANIFEST} is damaged"
    sizes = {entry.key: entry.size for entry in store.entries()}
    by_file = (_size_problem(name, sizes.get(name), record) for name, record in manifest.files.items())
    problems = [problem for problem in by_file if problem]
    if len(problems) > 3:
        problems[3:] = [f"so are {len(problems) - 3} more files"]
    return "; ".join(problems) or None


def verify_file(path: Path, record: FileRecord) -> str | None:
    """Describes what is wrong with a local copy of a file, or returns None."""
    try:
        if wrong := _size_problem(path.name, path.stat().st_size, record):
            return wrong
        with path.open("rb", buffering=0) as stream:
            return None if FileRecord.from_stream(stream) == record else f"{path.name} does not match its checksum"
    except FileNotFoundError:
        return f"{path.name} is missing"


def _size_problem(name: str, size: int | None, record: FileRecord) -> str | None:
    if size is None:
        return f"{name} is missing"
    return None if size == record.size else f"{name} is {size:,} bytes long instead of {record.size:,}"
