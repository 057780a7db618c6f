"""The resource graph of the platform: buckets, the namespace, the pods' accounts, the API key, roles and monitoring."""

import json
import os
from functools import cached_property
from typing import Any

import pulumi
from pulumi import Resource, ResourceOptions

from components.dynamic import declare
from components.kubernetes import objects
from components.platform import providers
from stack_state.site import USAGE_PREFIX
from submission.errors import RefusedError
from submission.names import PLATFORM_STACK
from submission.platform import Platform
from targets.hosts import host_for
from targets.kubernetes.client.connection import connect
from targets.kubernetes.doctor import prerequisites
from targets.kubernetes.manifests import accounts, monitoring, network_policies
from targets.kubernetes.manifests.build import KEY_VARIABLES
from targets.kubernetes.naming import BUILDER, PREDICTOR, ROUTER, Manifest
from targets.kubernetes.platform import policies

# `platform up` reads each account's keys from the usual AWS variables with these prefixes.
KEY_PREFIXES = {BUILDER: "SLIPWAY_BUILDER_", PREDICTOR: "SLIPWAY_READER_", ROUTER: "SLIPWAY_ROUTER_"}


class PlatformStack(pulumi.ComponentResource):
    outputs: dict[str, Any]

    def __init__(self, name: str, platform: Platform, opts: ResourceOptions | None = None) -> None:
        _validate_platform(platform)
        keys = {} if platform.cluster.oidc_provider_arn else _keys_from_the_environment()
        self._site = host_for(platform).updates.locate(platform, PLATFORM_STACK, "")  # its objects carry no owner id
        if keys and ROUTER not in keys and connect(self._site).get("ServiceAccount", ROUTER):
            names = " and ".join(KEY_PREFIXES[ROUTER] + variable for variable in KEY_VARIABLES)
            raise RefusedError(f"The arenas' routers have S3 keys, and would lose them. Set {names} again.")
        optional = [*network_policies.policies(platform), *monitoring.objects(platform)]
        if platform.cluster.monitoring.operator:
            prerequisites.require_prometheus_operator(connect(self._site))
        super().__init__("slipway:index:Platform", name, None, opts)
        self._prefix, self._platform = name, platform
        makes_namespace = not platform.cluster.existing_namespace
        self._after: list[Resource] = []
        self._after.append(self._guard("first", makes_namespace=makes_namespace, removes=True))
        self._provider = objects.provider(f"{name}-cluster", self._site, self._child_options())

        resources = [] if platform.cluster.buckets.existing else self._buckets()
        if makes_namespace:
            self._after.append(self._object(accounts.namespace(platform)))
        roles: dict[str, pulumi.Output[str]] = {}
        for account in keys or KEY_PREFIXES:
            resources += (
                self._account_with_keys(account, keys[account]) if keys else self._account_with_role(account, roles)
            )
        resources += [self._object(manifest) for manifest in (*accounts.rbac_objects(platform), *optional)]
        for provider, key in ((providers.ApiKeyProvider, "api-key"), (providers.CompileKeyProvider, "compile-key")):
            resources.append(declare(provider, f"{name}-{key}", self._site, {}, self._child_options()))
        self._after += resources
        self._guard("last", makes_namespace=False)

        self.outputs = {
            "cluster": self._site.cluster,
            "namespace": platform.namespace,
            "models_bucket": platform.models_bucket,
            "rewards_bucket": platform.rewards_bucket,
            "builder_role": roles.get(BUILDER),
            "predictor_role": roles.get(PREDICTOR),
        }
        self.register_outputs({})

    def _buckets(self) -> list[Resource]:
        platform = self._platform
        resources: list[Resource] = []
        for bucket in policies.bucket_names(platform):
            name = f"{self._prefix}-bucket-{bucket}"
            if platform.s3 and platform.s3.endpoint:
                rules = json.dumps(policies.lifecycle_rules(platform, bucket))
                inputs = {"bucket": bucket, "rules": rules, "force_destroy": platform.cluster.buckets.force_destroy}
                resources += [declare(providers.BucketProvider, name, self._site, inputs, self._child_options())]
            else:
                from components.platform import aws

                resources += aws.bucket(name, platform, bucket, self._aws_options)
        return resources

    def _account_with_keys(self, account: str, keys: dict[str, str]) -> list[Resource]:
        secret = accounts.s3_keys_secret(self._platform, account, objects.secret_data(keys))
        return [self._object(secret), self._object(accounts.s3_key_account(self._platform, account))]

    def _account_with_role(self, account: str, roles: dict[str, pulumi.Output[str]]) -> list[Resource]:
        from components.platform import aws

        roles[account], resources = aws.role(f"{self._prefix}-{account}", self._platform, account, self._aws_options)
        return [*resources, self._object(accounts.iam_role_account(self._platform, account, roles[account]))]

    @cached_property
    def _aws_options(self) -> ResourceOptions:
        """Creates the AWS provider on first use, since a platform with another store needs no AWS plugin."""
        from components.platform import aws

        return aws.options(self._prefix, self._platform, self, self._after[:1])

    def _guard(self, which: str, **inputs: bool) -> Resource:
        return declare(
            providers.GuardProvider, f"{self._prefix}-guard-{which}", self._site, inputs, self._child_options()
        )

    def _object(self, manifest: Manifest) -> Resource:
        name = f"{self._prefix}-{manifest['kind'].lower()}-{manifest['metadata']['name']}"
        # Setting cluster.existing_namespace later must not delete the namespace.
        is_kept = manifest["kind"] == "Namespace"
        own = ResourceOptions(provider=self._provider, deleted_with=self._after[0], retain_on_delete=is_kept)
        return objects.declare_object(name, manifest, self._child_options().merge(own))

    def _child_options(self) -> ResourceOptions:
        return ResourceOptions(parent=self, depends_on=list(self._after))


def _validate_platform(platform: Platform) -> None:
    platform.require_cluster()
    if platform.cluster.oidc_provider_arn and platform.s3 and platform.s3.endpoint:
        raise RefusedError("cluster.oidc_provider_arn gives pods AWS roles, which the store at s3.endpoint cannot use.")


def _keys_from_the_environment() -> dict[str, dict[str, str]]:
    """Reads the pods' S3 keys. The operator's own keys are never a default, since a predictor must not write models."""
    prefixes = dict(KEY_PREFIXES)
    if not any(os.environ.get(prefixes[ROUTER] + variable) for variable in KEY_VARIABLES):  # only arenas need them
        del prefixes[ROUTER]
    names = [prefix + variable for prefix in prefixes.values() for variable in KEY_VARIABLES]
    if missing := [name for name in names if not os.environ.get(name)]:
        raise RefusedError(
            f"The pods need S3 keys. Set {', '.join(missing)}: the builder's must write to both buckets, and the "
            f"reader's only to {USAGE_PREFIX}. On EKS, set cluster.oidc_provider_arn instead."
        )
    return {
        account: {variable: os.environ[prefix + variable] for variable in KEY_VARIABLES}
        for account, prefix in prefixes.items()
    }
