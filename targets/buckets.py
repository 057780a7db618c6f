"""Opens a stack's S3 buckets. If they are on the built-in S3 server, this starts it."""

from typing import TYPE_CHECKING

from stack_state.site import Site
from storage.store import S3Access

if TYPE_CHECKING:
    from storage.s3 import S3Store


def s3_access(site: Site) -> S3Access:
    if not site.uses_builtin_s3:
        return site.external_s3
    from targets.local.s3_server import S3Server

    return S3Server(site.local_home).ensure()


def s3_environment(site: Site) -> dict[str, str]:
    """Returns the variables with which a local child process reaches the store."""
    environment = s3_access(site).environment()
    if site.uses_builtin_s3:  # the user's own AWS session must not be mixed with the server's keys
        environment |= {"AWS_SESSION_TOKEN": "", "AWS_EC2_METADATA_DISABLED": "true"}
    return environment


def open_bucket(site: Site, bucket: str, prefix: str = "") -> "S3Store":
    from storage.s3 import S3Store  # boto3 takes a fifth of a second to import

    return S3Store(f"s3://{bucket}/{prefix}", s3_access(site))


def missing_buckets(site: Site) -> list[str]:
    return [name for name in site.buckets if not open_bucket(site, name).bucket_exists()]
