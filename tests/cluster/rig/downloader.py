"""A stand-in for KServe's storage initializer. As it does, it lists by raw prefix and skips empty objects."""

import os
import sys
from pathlib import Path

import boto3
from botocore.exceptions import BotoCoreError, ClientError


def download(client, uri, folder):
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    keys = [item["Key"] for page in pages for item in page.get("Contents", []) if item["Size"]]
    if not keys:
        sys.exit(f"Storage initialization failed: no model found in {uri}")
    for key in keys:
        path = Path(folder, key.removeprefix(prefix).lstrip("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(client.get_object(Bucket=bucket, Key=key)["Body"].read())
    print(f"Copied {uri}")


if __name__ == "__main__":
    try:
        for pair in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
            download(boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"]), *pair)
    except (BotoCoreError, ClientError) as error:
        sys.exit(f"Storage initialization failed: {error}")
