"""A `Store` under an S3 prefix. The prefix always ends in `/`, so `m-v1` never includes `m-v10`."""

import base64
import hashlib
import os
import random
import time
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

from storage.objects import ObjectInfo, S3Access, Write, download_to_file, is_loopback
from storage.s3_upload import MultipartUpload
from submission.errors import BusyError, SlipwayError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MAX_KEYS_PER_DELETE = 1000
_DOWNLOAD_TRIES = 3
_COPY_PART = 256 * 2**20
_NOTE_METADATA_KEY = "slipway-note"
_ABSENT = ("NoSuchKey", "NoSuchBucket", "NoSuchUpload", "404")
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict")
_UPDATE_TIMEOUT_SECONDS = 60
_REGIONS_WITHOUT_CONSTRAINT = (None, "us-east-1", "aws-global")
# The credentials or an object lock protect old versions, or the store has no versioning.
_NO_VERSIONS = ("AccessDenied", "NotImplemented", "MethodNotAllowed", "InvalidRequest")
# For these operations boto3 sends a CRC32 in place of the Content-MD5 that older stores require.
_NEED_MD5 = ("DeleteObjects", "PutBucketLifecycleConfiguration", "PutBucketPolicy", "PutBucketTagging")


@cache
def _client(access: S3Access, _variables: frozenset[tuple[str, str]]) -> "S3Client":
    """Returns a shared client. `_variables` only keys the cache, since a client keeps its first credentials."""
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
            with self.translate_errors("reach"):
                self.client = _client(access, frozenset(v for v in os.environ.items() if v[0].startswith("AWS_")))
        except ValueError as error:
            hint = "It must be a URL such as https://host:9000."
            raise SlipwayError(f"Cannot reach {self.uri}: {error}. {hint}") from None

    def with_prefix(self, prefix: str) -> "S3Store":
        """Returns a store for another prefix of the same bucket."""
        return S3Store(f"s3://{self.bucket}/{prefix}", self._access)

    def bucket_exists(self) -> bool:
        with self.translate_errors("reach", *_ABSENT):
            self.client.head_bucket(Bucket=self.bucket)
            return True
        return False

    def ensure_bucket(self) -> None:
        if self.bucket_exists():
            return
        region = self.client.meta.region_name
        location: Any = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        with self.translate_errors("create the bucket of", "BucketAlreadyOwnedByYou"):
            self.client.create_bucket(Bucket=self.bucket, **({} if region in _REGIONS_WITHOUT_CONSTRAINT else location))

    def get(self, key: str) -> bytes | None:
        with self.translate_errors(f"read {key} in", *_ABSENT):
            return self.client.get_object(Bucket=self.bucket, Key=self.prefix + key)["Body"].read()
        return None

    def put(self, key: str, data: bytes) -> None:
        self._put(key, data)

    def put_with_note(self, key: str, data: bytes, note: str) -> None:
        self._put(key, data, Metadata={_NOTE_METADATA_KEY: note})

    def put_if_absent(self, key: str, data: bytes) -> bool:
        return self._put(key, data, *_LOST_RACE, IfNoneMatch="*")

    def _put(self, key: str, data: bytes, *ignored_codes: str, **options: Any) -> bool:
        with self.translate_errors(f"write {key} to", *ignored_codes):
            self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data, **options)
            return True
        return False

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        deadline = time.monotonic() + _UPDATE_TIMEOUT_SECONDS
        while not self._update_once(key, change):
            if time.monotonic() >= deadline:
                raise BusyError(f"Others kept changing {self.uri}{key} for {_UPDATE_TIMEOUT_SECONDS} s. Try again.")
            time.sleep(random.uniform(0, 0.2))

    def _update_once(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bool:
        before, version = None, None
        with self.translate_errors(f"read {key} in", *_ABSENT):
            reply = self.client.get_object(Bucket=self.bucket, Key=self.prefix + key)
            before, version = reply["Body"].read(), reply["ETag"]
        if (data := change(before)) is None:
            return True
        if version is None:
            return self.put_if_absent(key, data)
        return self._put(key, data, *_LOST_RACE, "NoSuchKey", IfMatch=version)

    def download(self, key: str, path: Path) -> str:
        """Downloads with retries of its own, since boto retries a request but not a body that breaks off."""
        for _ in range(_DOWNLOAD_TRIES - 1):
            with suppress(SlipwayError):
                return download_to_file(self, key, path)
        return download_to_file(self, key, path)

    @contextmanager
    def open_read(self, key: str) -> Iterator[IO[bytes]]:
        with self.translate_errors(f"read {key} in"):
            body = self.client.get_object(Bucket=self.bucket, Key=self.prefix + key)["Body"]
            with closing(body):
                yield cast(IO[bytes], body)

    @contextmanager
    def open_write(self, key: str, size: int) -> Iterator[Write]:
        upload = MultipartUpload(self.client, self.bucket, self.prefix + key, size)
        with self.translate_errors(f"write {key} to"):
            try:
                yield upload.write
                upload.finish()
            except BaseException:
                upload.abort()
                raise

    def copy(self, origin: "S3Store", entry: ObjectInfo) -> None:
        """Copies inside S3, and only if the object is still the version in `entry`."""
        source: Any = {"Bucket": origin.bucket, "Key": origin.prefix + entry.key}
        config = TransferConfig(multipart_threshold=_COPY_PART, multipart_chunksize=_COPY_PART, max_concurrency=4)
        condition = {"CopySourceIfMatch": f'"{entry.version}"'}
        with self.translate_errors(f"copy {origin.uri}{entry.key} to"):
            self.client.copy(source, self.bucket, self.prefix + entry.key, ExtraArgs=condition, Config=config)

    def note(self, key: str) -> str | None:
        """Returns the text that `put_with_note` stored in the object's metadata."""
        with self.translate_errors(f"read {key} in", *_ABSENT):
            metadata = self.client.head_object(Bucket=self.bucket, Key=self.prefix + key)["Metadata"]
            return {name.lower(): value for name, value in metadata.items()}.get(_NOTE_METADATA_KEY)
        return None

    def entry(self, key: str) -> ObjectInfo | None:
        with self.translate_errors(f"read {key} in", *_ABSENT):
            head = self.client.head_object(Bucket=self.bucket, Key=self.prefix + key)
            return ObjectInfo(key, head["ContentLength"], head["ETag"].strip('"'))
        return None

    def entries(self, prefix: str = "") -> Iterator[ObjectInfo]:
        with self.translate_errors("list", *_ABSENT):
            for page in self._pages("list_objects_v2", Prefix=self.prefix + prefix):
                for item in page.get("Contents", []):
                    yield ObjectInfo(item["Key"].removeprefix(self.prefix), item["Size"], item["ETag"].strip('"'))

    def folders(self, prefix: str = "") -> list[str]:
        parent = self.prefix + prefix
        with self.translate_errors("list", *_ABSENT):
            pages = self._pages("list_objects_v2", Prefix=parent, Delimiter="/")
            return [item["Prefix"][len(parent) : -1] for page in pages for item in page.get("CommonPrefixes", [])]
        return []

    def uploads(self, key: str = "") -> list[tuple[str, str]]:
        """Returns the key and id of each unfinished upload whose key starts with `key`.

        MinIO lists no uploads for a folder's prefix, and every bucket's for no prefix, so the list is filtered here.
        """
        with self.translate_errors("list the uploads of", *_ABSENT):
            pages = self._pages("list_multipart_uploads", Prefix=self.prefix + key if key else "")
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
        """Removes the old versions and delete markers under `prefix`, which a versioned bucket keeps and bills.

        An operator who withholds the permission to do so has chosen to keep them.
        """
        with self.translate_errors("list the versions in", *_ABSENT, *_NO_VERSIONS):
            pages = list(self._pages("list_object_versions", Prefix=self.prefix + prefix))
            versions = [each for page in pages for each in page.get("Versions", []) if not each["IsLatest"]]
            markers = [each for page in pages for each in page.get("DeleteMarkers", [])]
            # If a version could not be removed, deleting its marker would bring the object back.
            kept = self._delete(versions, *_ABSENT, *_NO_VERSIONS)
            self._delete([marker for marker in markers if marker["Key"] not in kept], *_ABSENT, *_NO_VERSIONS)

    def _delete(self, objects: list[dict[str, Any]], *ignored_codes: str) -> set[str]:
        """Deletes objects, and returns the keys that S3 kept with one of `ignored_codes`."""
        kept: set[str] = set()
        names: list[Any] = [{k: each[k] for k in ("Key", "VersionId") if k in each} for each in objects]
        for start in range(0, len(names), _MAX_KEYS_PER_DELETE):
            page = names[start : start + _MAX_KEYS_PER_DELETE]
            with self.translate_errors("delete from", *_ABSENT):
                reply = self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": page, "Quiet": True})
                kept |= {error["Key"] for error in reply.get("Errors", [])}
                if errors := [error for error in reply.get("Errors", []) if error["Code"] not in ignored_codes]:
                    raise SlipwayError(
                        f"S3 would not delete {len(errors)} of the objects under {self.uri}, among them "
                        f"{errors[0]['Key']}: {errors[0]['Code']} ({errors[0].get('Message', 'no reason given')})."
                    )
        return kept

    def abort_uploads(self, keys: list[str]) -> None:
        """Aborts each key's uploads. After a restart, MinIO lists an upload only under its exact key."""
        self._abort([(key, upload) for name in keys for key, upload in self.uploads(name) if key == name])

    def clear(self) -> None:
        self._abort(self.uploads())
        self.delete([entry.key for entry in self.entries()])
        if left := next(self.entries(), None):
            raise SlipwayError(f"{self.uri}{left.key} appeared during the deletion. Stop what writes there, and retry.")
        self.purge()

    def _pages(self, operation: Any, **options: str) -> Any:
        return self.client.get_paginator(operation).paginate(Bucket=self.bucket, **options)

    def _has_upload(self, key: str, upload: str) -> bool:
        try:
            self.client.list_parts(Bucket=self.bucket, Key=key, UploadId=upload, MaxParts=1)
        except ClientError as error:
            return error.response.get("Error", {}).get("Code") not in _ABSENT
        return True

    def _abort(self, uploads: list[tuple[str, str]]) -> None:
        for key, upload in uploads:
            with self.translate_errors(f"abort the upload of {key} to", *_ABSENT):
                self.client.abort_multipart_upload(Bucket=self.bucket, Key=self.prefix + key, UploadId=upload)

    @contextmanager
    def translate_errors(self, action: str, *ignored_codes: str) -> Iterator[None]:
        """Turns boto's errors into a `SlipwayError`. One with a code in `ignored_codes` silently ends the block."""
        try:
            yield
        except ClientError as error:
            code, message = (error.response.get("Error", {}).get(field) for field in ("Code", "Message"))
            if code not in ignored_codes:
                raise SlipwayError(f"Cannot {action} {self.uri}: {code} ({message}).") from None
        except BotoCoreError as error:
            raise SlipwayError(f"Cannot {action} {self.uri}: {error}") from None
