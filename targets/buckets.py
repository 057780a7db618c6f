"""Opens a stack's S3 buckets. If they are on the built-in S3 server, this starts it."""

from typing import TYPE_CHECKING

from arena.events import events_prefix
from stack_state.site import Site
from storage.store import S3Access
from submission.platform import Platform

if TYPE_CHECKING:
    from storage.s3 import S3Store


def s3_access(site: Site) -> S3Access:
    if not site.uses_builtin_s3:
        return site.external_s3
    from targets.local.s3_server import S3Server

    return S3Server(site.local_home).ensure()


def pod_s3_access(platform: Platform) -> S3Access:
    """Returns the S3 endpoint and region that pods use."""
    endpoint = platform.cluster.s3_endpoint or (platform.s3.endpoint if platform.s3 else None)
    return S3Access(endpoint and endpoint.rstrip("/"), platform.s3.region if platform.s3 else None)


def s3_environment(site: Site) -> dict[str, str]:
    """Returns the variables with which a local child process reaches the store."""
    environment = s3_access(site).environment()
    if site.uses_builtin_s3:  # the user's own AWS session must not be mixed with the server's keys
        environment |= {"AWS_SESSION_TOKEN": "", "AWS_EC2_METADATA_DISABLED": "true"}
    return environment


def open_bucket(site: Site, bucket: str, prefix: str = "") -> "S3Store":
    from storage.s3 import S3Store  # boto3 takes a fifth of a second to import

    return S3Store(f"s3://{bucket}/{prefix}", s3_access(site))


def events_store(site: Site) -> "S3Store":
    """Opens the events of a channel's arena."""
    return open_bucket(site, site.models_bucket, events_prefix(site.submission_id, site.owner_id))


def missing_buckets(site: Site) -> list[str]:
    return [name for name in site.buckets if not open_bucket(site, name).bucket_exists()]
