"""One object of any size on its way into S3. A part is sent while the next is being filled."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from botocore.exceptions import BotoCoreError, ClientError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

PART = 8 * 2**20

_MOST_PARTS = 10_000


class Upload:
    """Holds at most two parts in memory. Its errors are boto's."""

    def __init__(self, client: "S3Client", bucket: str, key: str, size: int) -> None:
        self._client, self._bucket, self._key = client, bucket, key
        self._part_size = min(max(PART, -(-size // _MOST_PARTS)), size + 1)
        # Used in turn: fresh memory for each part would cost more than copying into it.
        self._filling, self._sending = bytearray(self._part_size), bytearray()
        self._filled = 0
        self._id: str | None = None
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
            self._client.put_object(Bucket=self._bucket, Key=self._key, Body=self._filling)  # type: ignore[arg-type]
            return
        if self._filled:
            self._send_filled()
        parts = [part.result() for part in self._parts]
        self._sender.shutdown()
        try:
            self._client.complete_multipart_upload(
                Bucket=self._bucket, Key=self._key, UploadId=str(self._id), MultipartUpload={"Parts": parts}
            )
        except ClientError as error:
            # Where the first answer was lost, the retry finds the upload gone and the object there.
            if error.response.get("Error", {}).get("Code") != "NoSuchUpload" or not self._has_arrived():
                raise

    def abort(self) -> None:
        self._sender.shutdown()
        if self._id:
            with suppress(BotoCoreError, ClientError):
                self._client.abort_multipart_upload(Bucket=self._bucket, Key=self._key, UploadId=self._id)

    def _has_arrived(self) -> bool:
        with suppress(ClientError):
            tag = self._client.head_object(Bucket=self._bucket, Key=self._key)["ETag"]
            return tag.strip('"').endswith(f"-{len(self._parts)}")
        return False

    def _send_filled(self) -> None:
        if self._parts:
            self._parts[-1].result()
        self._parts.append(self._sender.submit(self._send, len(self._parts) + 1, self._filling))
        self._filling, self._sending, self._filled = self._sending or bytearray(self._part_size), self._filling, 0

    def _send(self, number: int, body: bytearray) -> "CompletedPartTypeDef":
        self._id = self._id or self._client.create_multipart_upload(Bucket=self._bucket, Key=self._key)["UploadId"]
        reply = self._client.upload_part(
            Bucket=self._bucket,
            Key=self._key,
            UploadId=self._id,
            PartNumber=number,
            Body=body,  # type: ignore[arg-type]
        )
        return {"PartNumber": number, "ETag": reply["ETag"]}
