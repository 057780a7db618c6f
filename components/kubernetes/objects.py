"""Declares plain manifests as pulumi-kubernetes resources, so that `render` and `up` cannot disagree."""

import os
from collections.abc import Mapping
from importlib import import_module

import pulumi
import pulumi_kubernetes
from pydantic.alias_generators import to_snake

from stack_state.site import Site
from targets.kubernetes.manifests.pods import encode_secret_data
from targets.kubernetes.naming import Manifest

_MODULES = {
    "v1": "core.v1",
    "batch/v1": "batch.v1",
    "networking.k8s.io/v1": "networking.v1",
    "policy/v1": "policy.v1",
    "rbac.authorization.k8s.io/v1": "rbac.v1",
}


def provider(name: str, site: Site, opts: pulumi.ResourceOptions) -> pulumi_kubernetes.Provider:
    # The SDK would copy this path into state, which teammates share. The plugin still sees the variable.
    kubeconfig = os.environ.pop("KUBECONFIG", None)
    try:
        return pulumi_kubernetes.Provider(
            name,
            context=site.context,
            # Without it, another name for the same cluster would replace every object.
            cluster_identifier=site.cluster,
            # A killed `up` leaves objects that state does not know. The names are reserved, so they are ours to take.
            enable_server_side_apply=True,
            upsert_existing_objects=True,
            enable_patch_force=True,
            opts=opts,
        )
    finally:
        if kubeconfig is not None:
            os.environ["KUBECONFIG"] = kubeconfig


def declare_object(name: str, manifest: Manifest, opts: pulumi.ResourceOptions) -> pulumi.CustomResource:
    version, kind = manifest["apiVersion"], manifest["kind"]
    if version not in _MODULES:
        custom = pulumi_kubernetes.apiextensions.CustomResource
        return custom(name, version, kind, manifest["spec"], manifest["metadata"], opts)
    fields = {to_snake(key): value for key, value in manifest.items() if key not in ("apiVersion", "kind")}
    module = import_module(f"pulumi_kubernetes.{_MODULES[version]}")
    resource: pulumi.CustomResource = getattr(module, kind)(name, opts, **fields)
    return resource


def secret_data(values: Mapping[str, pulumi.Input[str] | None]) -> pulumi.Output[dict[str, str]]:
    return pulumi.Output.secret(pulumi.Output.all(**values).apply(encode_secret_data))
