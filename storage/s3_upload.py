"""A streaming upload of one object to S3. Each part is sent while the next is being filled."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from botocore.exceptions import BotoCoreError, ClientError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

PART_SIZE = 8 * 2**20

_MAX_PARTS = 10_000


class MultipartUpload:
    """An upload that holds at most two parts in memory, and raises boto's own errors."""

    def __init__(self, client: "S3Client", bucket: str, key: str, size: int) -> None:
        self._client = client
        self._target: dict[str, Any] = {"Bucket": bucket, "Key": key}
        self._part_size = min(max(PART_SIZE, -(-size // _MAX_PARTS)), size + 1)
        # Two buffers alternate, since allocating one for each part would cost more than copying into it.
        self._filling, self._sending = bytearray(self._part_size), bytearray()
        self._filled = 0
        self._id = ""
        self._sender = ThreadPoolExecutor(1)
        self._parts: list[Future[CompletedPartTypeDef]] = []

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            piece, rest = rest[: self._part_size - self._filled], rest[self._part_size - self._filled :]
            memoryview(self._filling)[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)
            if self._filled == self._part_size:
                self._send_filled()

    def finish(self) -> None:
        del self._filling[self._filled :]
        if not self._parts:
            self._client.put_object(**self._target, Body=self._filling)  # type: ignore[arg-type]
            return
        if self._filled:
            self._send_filled()
        parts = [part.result() for part in self._parts]
        self._sender.shutdown()
        try:
            self._client.complete_multipart_upload(**self._target, UploadId=self._id, MultipartUpload={"Parts": parts})
        except ClientError as error:
            # If the first response was lost, the retry finds the upload gone and the object complete.
            if error.response.get("Error", {}).get("Code") != "NoSuchUpload" or not self._is_complete():
                raise

    def abort(self) -> None:
        self._sender.shutdown()
        if self._id:
            with suppress(BotoCoreError, ClientError):
                self._client.abort_multipart_upload(**self._target, UploadId=self._id)

    def _is_complete(self) -> bool:
        with suppress(ClientError):
            tag = self._client.head_object(**self._target)["ETag"]
            return tag.strip('"').endswith(f"-{len(self._parts)}")  # a multipart ETag ends in the number of parts
        return False

    def _send_filled(self) -> None:
        if self._parts:
            self._parts[-1].result()
        self._parts.append(self._sender.submit(self._send, len(self._parts) + 1, self._filling))
        self._filling, self._sending, self._filled = self._sending or bytearray(self._part_size), self._filling, 0

    def _send(self, number: int, body: bytearray) -> "CompletedPartTypeDef":
        self._id = self._id or self._client.create_multipart_upload(**self._target)["UploadId"]
        reply = self._client.upload_part(**self._target, UploadId=self._id, PartNumber=number, Body=body)  # type: ignore[arg-type]
        return {"PartNumber": number, "ETag": reply["ETag"]}
