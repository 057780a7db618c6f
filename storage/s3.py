"""An S3 prefix as a store. The prefix always ends in `/`, so `m-v1` never reaches into `m-v10`."""

import base64
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from tenacity import Retrying, retry_if_result, stop_after_delay, wait_random

from storage.objects import Entry, S3Access, Write, copy_out, is_loopback
from storage.upload import Upload
from submission.errors import BusyError, SlipwayError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ObjectIdentifierTypeDef

_DELETE_PAGE = 1000
_DOWNLOAD_TRIES = 3
_COPY_PART = 256 * 2**20
_NOTE = "slipway-note"
_ABSENT = ("NoSuchKey", "NoSuchBucket", "NoSuchUpload", "404")
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict")
_UPDATE_SECONDS = 60
# The credentials or an object lock protect old versions, or the store has no versioning.
_NO_VERSIONS = ("AccessDenied", "NotImplemented", "MethodNotAllowed", "InvalidRequest")
# boto3 sends these a CRC32 in place of the Content-MD5 that older stores require.
_NEED_MD5 = ("DeleteObjects", "PutBucketLifecycleConfiguration", "PutBucketPolicy", "PutBucketTagging")


def client(access: S3Access) -> "S3Client":
    """A client keeps the keys that it first found, or their absence, so other AWS variables get another client."""
    return _client(access, frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@cache
def _client(access: S3Access, _variables: frozenset[tuple[str, str]]) -> "S3Client":
    endpoint = access.endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    config = Config(
        proxies={} if is_loopback(endpoint) else None,
        retries={"mode": "standard", "max_attempts": 4},
        connect_timeout=5,
        max_pool_connections=32,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    session = boto3.Session(access.access_key, access.secret_key, region_name=access.region)
    s3 = session.client("s3", endpoint_url=access.endpoint, config=config)
    for operation in _NEED_MD5:
        s3.meta.events.register(f"before-sign.s3.{operation}", _add_content_md5)
    return s3


def _add_content_md5(request: AWSRequest, **_: Any) -> None:
    digest = hashlib.md5(cast(bytes, request.body), usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


class S3Store:
    def __init__(self, uri: str, access: S3Access) -> None:
        self.bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        self.prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        self.uri = f"s3://{self.bucket}/{self.prefix}"
        self._access = access
        try:
            with self.explained("reach"):
                self.client = client(access)
        except ValueError as error:
            raise SlipwayError(
                f"Cannot reach {self.uri}: {error}. It must be a URL such as https://host:9000."
            ) from None

    def at(self, prefix: str) -> "S3Store":
        """Another prefix of the same bucket."""
        return S3Store(f"s3://{self.bucket}/{prefix}", self._access)

    def bucket_exists(self) -> bool:
        with self.explained("reach", *_ABSENT):
            self.client.head_bucket(Bucket=self.bucket)
            return True
        return False

    def ensure_bucket(self) -> None:
        if self.bucket_exists():
            return
        with self.explained("create the bucket of", "BucketAlreadyOwnedByYou"):
            region = self.client.meta.region_name
            if region in (None, "us-east-1", "aws-global"):
                self.client.create_bucket(Bucket=self.bucket)
            else:
                self.client.create_bucket(Bucket=self.bucket, CreateBucketConfiguration={"LocationConstraint": region})  # type: ignore[typeddict-item]

    def get(self, key: str) -> bytes | None:
        with self.explained(f"read {key} in", *_ABSENT):
            return self.client.get_object(Bucket=self.bucket, Key=self.prefix + key)["Body"].read()
        return None

    def put(self, key: str, data: bytes) -> None:
        with self.explained(f"write {key} to"):
            self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data)

    def put_new(self, key: str, data: bytes) -> bool:
        with self.explained(f"write {key} to", *_LOST_RACE):
            self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data, IfNoneMatch="*")
            return True
        return False

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        until_written = Retrying(
            retry=retry_if_result(lambda written: not written),
            stop=stop_after_delay(_UPDATE_SECONDS),
            wait=wait_random(0, 0.2),
            retry_error_callback=lambda _: False,
        )
        if not until_written(self._update_once, key, change):
            raise BusyError(f"Others kept changing {self.uri}{key} for {_UPDATE_SECONDS} s. Try again.")

    def _update_once(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bool:
        before, version = None, None
        with self.explained(f"read {key} in", *_ABSENT):
            reply = self.client.get_object(Bucket=self.bucket, Key=self.prefix + key)
            before, version = reply["Body"].read(), reply["ETag"]
        if (data := change(before)) is None:
            return True
        if version is None:
            return self.put_new(key, data)
        with self.explained(f"write {key} to", *_LOST_RACE, "NoSuchKey"):
            self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data, IfMatch=version)
            return True
        return False

    def download(self, key: str, path: Path) -> str:
        """boto tries a request again, but not a body that breaks off."""
        for _ in range(_DOWNLOAD_TRIES - 1):
            with suppress(SlipwayError):
                return copy_out(self, key, path)
        return copy_out(self, key, path)

    @contextmanager
    def reading(self, key: str) -> Iterator[IO[bytes]]:
        with (
            self.explained(f"read {key} in"),
            closing(self.client.get_object(Bucket=self.bucket, Key=self.prefix + key)["Body"]) as body,
        ):
            yield cast(IO[bytes], body)

    @contextmanager
    def writing(self, key: str, size: int) -> Iterator[Write]:
        upload = Upload(self.client, self.bucket, self.prefix + key, size)
        with self.explained(f"write {key} to"):
            try:
                yield upload.write
                upload.finish()
            except BaseException:
                upload.abort()
                raise

    def copy(self, origin: "S3Store", entry: Entry) -> None:
        """Copies inside S3, and only if the object is still the version in `entry`."""
        with self.explained(f"copy {origin.uri}{entry.key} to"):
            self.client.copy(
                {"Bucket": origin.bucket, "Key": origin.prefix + entry.key},
                self.bucket,
                self.prefix + entry.key,
                ExtraArgs={"CopySourceIfMatch": f'"{entry.version}"'},
                Config=TransferConfig(
                    multipart_threshold=_COPY_PART, multipart_chunksize=_COPY_PART, max_concurrency=4
                ),
            )

    def put_noted(self, key: str, data: bytes, note: str) -> None:
        """Writes an object with a note in its metadata, outside its bytes."""
        with self.explained(f"write {key} to"):
            self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data, Metadata={_NOTE: note})

    def note(self, key: str) -> str | None:
        with self.explained(f"read {key} in", *_ABSENT):
            metadata = self.client.head_object(Bucket=self.bucket, Key=self.prefix + key)["Metadata"]
            return {name.lower(): value for name, value in metadata.items()}.get(_NOTE)
        return None

    def entry(self, key: str) -> Entry | None:
        with self.explained(f"read {key} in", *_ABSENT):
            head = self.client.head_object(Bucket=self.bucket, Key=self.prefix + key)
            return Entry(key, head["ContentLength"], head["ETag"].strip('"'))
        return None

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        with self.explained("list", *_ABSENT):
            pages = self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket, Prefix=self.prefix + prefix
            )
            for page in pages:
                for item in page.get("Contents", []):
                    yield Entry(item["Key"].removeprefix(self.prefix), item["Size"], item["ETag"].strip('"'))

    def folders(self, prefix: str = "") -> list[str]:
        parent = self.prefix + prefix
        with self.explained("list", *_ABSENT):
            pages = self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket, Prefix=parent, Delimiter="/"
            )
            return [item["Prefix"][len(parent) : -1] for page in pages for item in page.get("CommonPrefixes", [])]
        return []

    def uploads(self, key: str = "") -> list[tuple[str, str]]:
        """The key and id of each unfinished upload, or of those whose key starts with `key`.

        MinIO lists none under a folder prefix, and without one lists those of every bucket, so they are filtered here.
        """
        with self.explained("list the uploads of", *_ABSENT):
            pages = self.client.get_paginator("list_multipart_uploads").paginate(
                Bucket=self.bucket, Prefix=self.prefix + key if key else ""
            )
            return [
                (item["Key"].removeprefix(self.prefix), item["UploadId"])
                for page in pages
                for item in page.get("Uploads", [])
                if item["Key"].startswith(self.prefix) and self._has_upload(item["Key"], item["UploadId"])
            ]
        return []

    def delete(self, keys: list[str]) -> None:
        self._delete([{"Key": self.prefix + key} for key in keys], *_ABSENT)

    def purge(self, prefix: str = "") -> None:
        """Removes what a versioned bucket keeps, and bills, of deleted objects whose keys start with `prefix`.

        An operator who withholds the permission to do so has chosen to keep them.
        """
        with self.explained("list the versions in", *_ABSENT, *_NO_VERSIONS):
            pages = self.client.get_paginator("list_object_versions").paginate(
                Bucket=self.bucket, Prefix=self.prefix + prefix
            )
            versions: list[ObjectIdentifierTypeDef] = []
            markers: list[ObjectIdentifierTypeDef] = []
            for page in pages:
                old = (each for each in page.get("Versions", []) if not each["IsLatest"])
                versions += [{"Key": each["Key"], "VersionId": each["VersionId"]} for each in old]
                markers += [
                    {"Key": each["Key"], "VersionId": each["VersionId"]} for each in page.get("DeleteMarkers", [])
                ]
            # Without its marker, a version that could not be removed would be the object again.
            kept = self._delete(versions, *_ABSENT, *_NO_VERSIONS)
            self._delete([marker for marker in markers if marker["Key"] not in kept], *_ABSENT, *_NO_VERSIONS)

    def _delete(self, objects: list["ObjectIdentifierTypeDef"], *harmless: str) -> set[str]:
        """Returns the keys that S3 did not delete, for a reason that is `harmless`."""
        kept: set[str] = set()
        for start in range(0, len(objects), _DELETE_PAGE):
            page = objects[start : start + _DELETE_PAGE]
            with self.explained("delete from", *_ABSENT):
                reply = self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": page, "Quiet": True})
                kept |= {error["Key"] for error in reply.get("Errors", [])}
                if errors := [error for error in reply.get("Errors", []) if error["Code"] not in harmless]:
                    first = errors[0]
                    raise SlipwayError(
                        f"S3 would not delete {len(errors)} of the objects under {self.uri}, among them "
                        f"{first['Key']}: {first['Code']} ({first.get('Message', 'no reason given')})."
                    )
        return kept

    def abandon(self, keys: list[str]) -> None:
        """It asks for each key by name: after a restart, that is the only way in which MinIO lists an upload."""
        self._abort([(key, upload) for name in keys for key, upload in self.uploads(name) if key == name])

    def clear(self) -> None:
        self._abort(self.uploads())
        self.delete([entry.key for entry in self.entries()])
        if left := next(self.entries(), None):
            raise SlipwayError(f"{self.uri}{left.key} appeared during the deletion. Stop what writes there, and retry.")
        self.purge()

    def _has_upload(self, key: str, upload: str) -> bool:
        try:
            self.client.list_parts(Bucket=self.bucket, Key=key, UploadId=upload, MaxParts=1)
        except ClientError as error:
            return error.response.get("Error", {}).get("Code") not in _ABSENT
        return True

    def _abort(self, uploads: list[tuple[str, str]]) -> None:
        for key, upload in uploads:
            with self.explained(f"abort the upload of {key} to", *_ABSENT):
                self.client.abort_multipart_upload(Bucket=self.bucket, Key=self.prefix + key, UploadId=upload)

    @contextmanager
    def explained(self, action: str, *harmless: str) -> Iterator[None]:
        """Turns boto's errors into ours; one whose code is `harmless` just ends the block."""
        try:
            yield
        except ClientError as error:
            detail = error.response.get("Error", {})
            if detail.get("Code") not in harmless:
                raise SlipwayError(
                    f"Cannot {action} {self.uri}: {detail.get('Code')} ({detail.get('Message')})."
                ) from None
        except BotoCoreError as error:
            raise SlipwayError(f"Cannot {action} {self.uri}: {error}") from None
