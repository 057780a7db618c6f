"""A stand-in for Pulumi's Kubernetes plugin, for machines that cannot download it. The real engine talks to it.

It keeps the habits of pulumi-kubernetes 4.32 that Slipway relies on or must survive: a create fails on an existing
object unless `upsertExistingObjects` is set; a `kubeconfig` input wins over the environment; a Job's template is
replaced, deleting first, and so is an unfinished Job with `replaceUnready`; deletes are foreground and awaited, but
not a Job's with `skipAwait`; a read that finds nothing drops the resource, and one that finds an edit makes the
next `up` undo it. It awaits no creation, and so refuses what
the real plugin would have awaited. It deletes in whichever cluster answers, and only without one does it honour
`PULUMI_K8S_DELETE_UNREACHABLE`. It answers a forbidden dry run with its inputs.
"""

import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import grpc
from google.protobuf import empty_pb2, json_format, struct_pb2
from pulumi.runtime import proto
from pulumi.runtime.proto import provider_pb2_grpc

from tests.cluster.rig.client import Client, Rejected, path_to

UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"
_SIGNATURE, _SECRET = "4dabf18193072939515e22adb298388d", "1b47061264138c4ac30d75fd1eb44270"
_NAME = "pulumi-resource-kubernetes"
_AWAITED = ("Job", "Service", "Ingress")


def plain(value):
    """Without Pulumi's wrappers for secrets, and with its floats made whole again."""
    if isinstance(value, struct_pb2.Struct):
        return plain(json_format.MessageToDict(value))
    if isinstance(value, dict):
        return plain(value["value"]) if _SIGNATURE in value else {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def struct(document):
    return json_format.ParseDict(document, struct_pb2.Struct())


def hidden(document):
    if document["kind"] != "Secret" or "data" not in document:
        return document
    return document | {"data": {_SIGNATURE: _SECRET, "value": document["data"]}}


def state(live, inputs):
    return struct(hidden(live) | {"__inputs": hidden(inputs)})


def annotated(manifest, name):
    return manifest["metadata"].get("annotations", {}).get(f"pulumi.com/{name}") == "true"


def is_unawaited(manifest):
    condition = manifest["metadata"].get("annotations", {}).get("pulumi.com/waitFor")
    return annotated(manifest, "skipAwait") or condition == "jsonpath={.metadata.uid}"


def pruned(live, declared):
    """The live values of the fields that were declared."""
    if isinstance(live, dict) and isinstance(declared, dict):
        kept = {key: pruned(live[key], value) for key, value in declared.items() if key in live}
        return {key: value for key, value in declared.items() if value == {}} | kept
    if isinstance(live, list) and isinstance(declared, list) and len(live) == len(declared):
        return [pruned(*pair) for pair in zip(live, declared, strict=True)]
    return live


def reporting(method):
    def wrapper(self, request, context):
        try:
            return method(self, request)
        except (Rejected, OSError, AssertionError) as error:
            context.abort(grpc.StatusCode.UNKNOWN, f"stand-in plugin: {error}")

    return wrapper


class Plugin(provider_pb2_grpc.ResourceProviderServicer):
    def GetPluginInfo(self, request, context):
        return proto.PluginInfo(version=version("pulumi_kubernetes"))

    def Cancel(self, request, context):
        return empty_pb2.Empty()

    def CheckConfig(self, request, context):
        return proto.CheckResponse(inputs=request.news)

    def DiffConfig(self, request, context):
        olds, news = plain(request.olds), plain(request.news)
        moved = olds.get("clusterIdentifier") != news.get("clusterIdentifier")
        changes = proto.DiffResponse.DIFF_NONE if olds == news else proto.DiffResponse.DIFF_SOME
        return proto.DiffResponse(changes=changes, replaces=["clusterIdentifier"] if moved else [])

    @reporting
    def Configure(self, request):
        self.settings = plain(request.args)
        file = self.settings.get("kubeconfig") or os.environ.get("KUBECONFIG") or Path.home() / ".kube" / "config"
        self.client = Client.of_kubeconfig(file, self.settings.get("context")) if Path(file).read_text() else None
        return proto.ConfigureResponse(acceptSecrets=True, supportsPreview=True)

    @reporting
    def Check(self, request):
        manifest = plain(request.news)
        assert manifest["kind"] not in _AWAITED or is_unawaited(manifest), "it cannot await this kind"
        return proto.CheckResponse(inputs=request.news)

    @reporting
    def Diff(self, request):
        state, news = plain(request.olds), plain(request.news)
        olds = pruned(state, state["__inputs"])
        changed = {key for key in {*olds, *news} if olds.get(key) != news.get(key)} - set(request.ignoreChanges)
        renamed = path_to(olds) != path_to(news)
        fixed = {"Job": {"spec"}, "Secret": {"data"}}.get(news["kind"], set())
        replaces = ["metadata"] if renamed or self._is_unready(news) else sorted(changed & fixed)
        return proto.DiffResponse(
            changes=proto.DiffResponse.DIFF_SOME if changed or replaces else proto.DiffResponse.DIFF_NONE,
            diffs=sorted(changed),
            replaces=replaces,
            deleteBeforeReplace=not renamed,
        )

    @reporting
    def Create(self, request):
        manifest = plain(request.properties)
        if not request.preview and str(self.settings.get("upsertExistingObjects")).lower() != "true":
            assert self.client.get(path_to(manifest)) is None, "the resource already exists in the cluster"
        metadata = manifest["metadata"]
        identifier = "/".join(filter(None, [metadata.get("namespace"), metadata["name"]]))
        return proto.CreateResponse(id=identifier, properties=self._apply(manifest, request.preview))

    @reporting
    def Update(self, request):
        return proto.UpdateResponse(properties=self._apply(plain(request.news), request.preview))

    @reporting
    def Read(self, request):
        inputs = plain(request.properties)["__inputs"]
        live = self.client.get(path_to(inputs))
        if live is None:
            return proto.ReadResponse()
        return proto.ReadResponse(id=request.id, properties=state(live, inputs), inputs=struct(hidden(inputs)))

    @reporting
    def Delete(self, request):
        if self.client is None:
            assert os.environ.get("PULUMI_K8S_DELETE_UNREACHABLE") == "true", "the cluster is unreachable"
            return empty_pb2.Empty()
        manifest = plain(request.properties)
        self.client.delete(path_to(manifest))
        is_awaited = manifest["kind"] != "Job" or not annotated(manifest, "skipAwait")
        while is_awaited and self.client.get(path_to(manifest)):
            time.sleep(0.2)
        return empty_pb2.Empty()

    def _apply(self, manifest, preview):
        if preview and self._is_forbidden(manifest):
            return state(manifest, manifest)
        if preview:
            return state(manifest | {"metadata": manifest["metadata"] | {"uid": UNKNOWN}}, manifest)
        force = str(self.settings.get("enablePatchForce", False)).lower()
        return state(self.client.apply(manifest, "pulumi-kubernetes", force=force), manifest)

    def _is_forbidden(self, manifest):
        try:
            self.client.apply(manifest, "pulumi-kubernetes", dryRun="All")
        except Rejected as error:
            return error.status == 403
        return False

    def _is_unready(self, manifest):
        live = annotated(manifest, "replaceUnready") and self.client.get(path_to(manifest))
        return bool(live) and not any(each["type"] == "Complete" for each in live["status"].get("conditions", []))


def install(folder):
    """Puts the real plugin there if this machine has it, and else this one. The folder goes on PATH."""
    folder.mkdir(exist_ok=True)
    if real_plugin():
        (folder / _NAME).symlink_to(real_plugin())
    else:
        root = Path(__file__).parents[3]
        (folder / _NAME).write_text(f"#!/bin/sh\ncd '{root}' && exec '{sys.executable}' -m {__name__}\n")
        (folder / _NAME).chmod(0o755)
    return folder


def real_plugin():
    installed = sorted(Path.home().glob(f".pulumi/plugins/resource-kubernetes-*/{_NAME}"))
    return shutil.which(_NAME) or (installed[-1] if installed else None)


def main():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    engine = os.getppid()
    server = grpc.server(ThreadPoolExecutor(16))
    provider_pb2_grpc.add_ResourceProviderServicer_to_server(Plugin(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    while os.getppid() == engine:
        time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    main()
