"""Renders the manifests that `up` would declare, without a cluster and with secrets masked."""

import yaml

from submission.channel import ChannelSpec
from submission.plan import Plan
from submission.platform import Platform
from submission.settings.engines import COMPILE_KEY_VARIABLE
from submission.settings.serving import API_KEY_VARIABLE
from targets.channels import ChannelState, route_member, routing_table
from targets.kubernetes.manifests import accounts, build, endpoint, engine, monitoring, network_policies, route, router
from targets.kubernetes.manifests.inference_service import disruption_budget
from targets.kubernetes.naming import BUILDER, PREDICTOR, ROUTER, Manifest, Owner, engine_metadata
from targets.kubernetes.platform import compile_key, platform_key

MASK = "[secret]"


def objects(owner: Owner, plan: Plan, has_token: bool) -> list[Manifest]:
    """Returns a submission's manifests in the order in which they are created."""
    manifests = []
    for artifact in plan.builds:
        token = {build.TOKEN_VARIABLE: MASK} if has_token else {}
        manifests += [build.token_secret(owner, artifact, token), build.job(owner, plan.platform, artifact)]
    if plan.engine:
        secrets = (
            each(owner.namespace, plan.engine.name, MASK) for each in (engine.token_secret, engine.assignment_secret)
        )
        manifests += [*secrets, engine.inference_service(plan)]
        if plan.platform.cluster.replicas.min > 1:
            manifests.append(disruption_budget(engine_metadata(owner.namespace, plan.engine.name)))
    if plan.key_fingerprint:
        manifests.append(endpoint.key_secret(owner, plan, {API_KEY_VARIABLE: MASK}))
    service = endpoint.inference_service(owner, plan)
    manifests += [service, *endpoint.disruption_budgets(owner, plan)]
    return [*manifests, *route.candidate_objects(owner, plan), *route.route_objects(owner, plan)]


def channel_objects(owner: Owner, spec: ChannelSpec, platform: Platform) -> list[Manifest]:
    """Returns a channel's manifests, as if its members had been deployed with this platform file."""
    members = {name: route_member(platform, owner.owner_id, share) for name, share in spec.traffic.items()}
    state = ChannelState(**dict(routing_table(spec, platform, members)), owner_id=owner.owner_id).changed()
    published, secrets = router.publication(owner, state), [router.arena_secret(owner, MASK)] if spec.arena else []
    return [router.state_config_map(owner, state), *secrets, *router.workload(owner, state), *filter(None, [published])]


def platform_objects(platform: Platform) -> list[Manifest]:
    """Returns the manifests of `platform up`. Its buckets and IAM roles are not Kubernetes objects."""
    manifests = [] if platform.cluster.existing_namespace else [accounts.namespace(platform)]
    for name in (BUILDER, PREDICTOR, ROUTER):
        if platform.cluster.oidc_provider_arn:
            manifests.append(accounts.iam_role_account(platform, name, "[the role's ARN]"))
        else:
            keys = dict.fromkeys(build.KEY_VARIABLES, MASK)
            manifests += [accounts.s3_keys_secret(platform, name, keys), accounts.s3_key_account(platform, name)]
    manifests.append(platform_key.manifest(platform.namespace, {API_KEY_VARIABLE: MASK}))
    manifests.append(compile_key.manifest(platform.namespace, {COMPILE_KEY_VARIABLE: MASK}))
    manifests += accounts.rbac_objects(platform)
    return [*manifests, *network_policies.policies(platform), *monitoring.objects(platform)]


def to_yaml(manifests: list[Manifest]) -> str:
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, _data: object) -> bool:
            return True

    def text(dumper: yaml.SafeDumper, value: str) -> yaml.ScalarNode:
        # Go's YAML reads more as a number than Python's does: a revision such as 1234e567, for one.
        ambiguous = value[:1].isdigit() or value.lower() in ("y", "n") or not value.isprintable()
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style='"' if ambiguous else None)

    Dumper.add_representer(str, text)
    return yaml.dump_all(manifests, Dumper=Dumper, sort_keys=False, width=1 << 20)
