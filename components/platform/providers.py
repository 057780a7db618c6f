"""The platform stack's dynamic providers."""

from typing import Any, ClassVar

from pydantic import Json

from components.providers.base import Provider, Result
from targets.buckets import open_bucket
from targets.kubernetes.client.connection import connect, connect_unless_gone
from targets.kubernetes.platform import compile_key, platform_key, platform_namespace, s3_buckets


class GuardProvider(Provider):
    """Declared twice. The first guard refuses a move, and the last refuses a `destroy` while submissions remain."""

    kind = "platform:Guard"
    watched_inputs: ClassVar = ("makes_namespace", "removes")

    makes_namespace: bool = False
    # True for the first guard, which removes the objects. The plugin would delete them in whichever cluster answers.
    removes: bool = False

    def apply(self) -> Result:
        if self.makes_namespace:
            platform_namespace.require_own_namespace(connect(self.site))
        return {}

    def exists(self, result: Result) -> bool:
        connect(self.site)  # raises if the kubeconfig leads to another cluster
        return True

    def remove(self, result: Result) -> None:
        if api := connect_unless_gone(self.site):
            platform_namespace.require_no_submissions(api)
            if self.removes:
                platform_namespace.remove_platform_objects(api, self.makes_namespace)


class ApiKeyProvider(Provider):
    """Generates the endpoints' key once, straight into its Secret. The first guard removes the Secret."""

    kind = "platform:ApiKey"

    def apply(self) -> Result:
        platform_key.ensure(connect(self.site))
        return {}

    def exists(self, result: Result) -> bool:
        return platform_key.read(connect(self.site)) is not None


class CompileKeyProvider(Provider):
    """Generates the engines' signing key in the same way."""

    kind = "platform:CompileKey"

    def apply(self) -> Result:
        compile_key.ensure(connect(self.site))
        return {}

    def exists(self, result: Result) -> bool:
        return compile_key.exists(connect(self.site))


class BucketProvider(Provider):
    """A bucket in an S3 store other than AWS. pulumi-aws needs calls that such stores lack."""

    kind = "platform:StoreBucket"
    watched_inputs: ClassVar = ("rules", "force_destroy")

    bucket: str
    rules: Json[list[dict[str, Any]]]
    force_destroy: bool

    def apply(self) -> Result:
        for rule in s3_buckets.create_bucket(self.site, self.bucket, self.rules):
            print(f"The store rejects the lifecycle rule {rule} for {self.bucket}, so it is left out.", flush=True)
        return {}

    def exists(self, result: Result) -> bool:
        return open_bucket(self.site, self.bucket).bucket_exists()

    def remove(self, result: Result) -> None:
        if self.force_destroy:
            s3_buckets.remove_bucket(self.site, self.bucket)
