"""Where the names of earlier releases went. Each old path still imports, with a `DeprecationWarning`."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A whole module, or `module:name`.
MOVED = {
    "cli.engine": "fleet.engine",
    "cli.fleet": "fleet.core",
    "cli.interrupts": "fleet.interrupts",
    "cli.login": "fleet.login",
    "cli.operations:Operations": "fleet.retired:Operations",
    "cli.orphans:collect": "fleet.retired:collect",
    "cli.preview.compare": "fleet.preview.compare",
    "cli.preview.effects": "fleet.preview.effects",
    "cli.preview.files": "fleet.files",
    "cli.preview.result": "fleet.preview.result",
    "cli.recovery": "fleet.recovery",
    "cli.state": "fleet.state",
    "cli.statuses:all_statuses": "fleet.retired:all_statuses",
    "cli.statuses:status_of": "fleet.retired:status_of",
    "cli.versions": "fleet.versions",
    "cli.workspace": "fleet.workspace",
    "components.provider:Dynamic": "components.dynamic:Dynamic",
    "components.provider:declare": "components.dynamic:declare",
    "quantize.config": "quantize.architectures.config",
    "quantize.native": "quantize.architectures.decoders",
    "serving.embedded.prepacked": "serving.prepacked",
    "submission.cluster:DEFAULT_CLASSES": "submission.placement:DEFAULT_CLASSES",
    "submission.cluster:ServingClass": "submission.placement:ServingClass",
    "submission.cluster:Toleration": "submission.placement:Toleration",
    "submission.cluster:Variables": "submission.placement:Variables",
    "targets.backend:read_whole": "components.prose:read_whole",
    "targets.kubernetes.access:OwnedObject": "targets.kubernetes.ownership:OwnedObject",
    "targets.kubernetes.access:cluster_identity": "targets.kubernetes.identity:cluster_identity",
    "targets.kubernetes.access:diagnose": "targets.kubernetes.doctor:diagnose",
    "targets.kubernetes.access:logs": "targets.kubernetes.logs:logs",
    "targets.kubernetes.access:owned_objects": "targets.kubernetes.ownership:owned_objects",
    "targets.kubernetes.access:reach": "targets.kubernetes.reach:reach",
    "targets.kubernetes.access:sweep": "targets.kubernetes.ownership:sweep",
    "targets.kubernetes.endpoint:cost_of_update": "targets.kubernetes.scaling:cost_of_update",
    "targets.local.engine_watch:attend": "targets.engine_watch:attend",
    "targets.local.engine_watch:builds_of": "targets.local.build:builds_of",
    "targets.local.engine_watch:end_noted_plugins": "fleet.retired:end_noted_plugins",
    "targets.local.engine_watch:note_plugins": "fleet.retired:note_plugins",
    "targets.local.engine_watch:providers_are_gone": "targets.engine_watch:providers_are_gone",
    "targets.local.home": "targets.home",
    "targets.local.processes": "targets.processes",
    "targets.local.tools": "targets.tools",
    "targets.stack:live_logs": "fleet.retired:live_logs",
    "targets.stack:locate": "fleet.retired:locate",
    "targets.stack:reach": "fleet.retired:reach",
}

_MODULES = {old.partition(":")[0] for old in MOVED}


def serve_old_paths() -> None:
    """Called by each package that has lost a name."""
    if not any(isinstance(finder, _OldPaths) for finder in sys.meta_path):
        sys.meta_path.insert(0, _OldPaths())


class _OldPaths:
    """Finds and loads the modules in the table, whether or not something is left of them."""

    def find_spec(self, name: str, path: Sequence[str] | None, _target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        left = PathFinder.find_spec(name, path)
        spec = ModuleSpec(name, self, origin=left and left.origin, loader_state=left and left.loader)  # type: ignore[arg-type]
        spec.has_location = left is not None
        return spec

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in MOVED:
            sys.modules[name] = _follow(name)
            return

        def attribute(wanted: str) -> Any:
            if f"{name}:{wanted}" not in MOVED:
                raise AttributeError(f"module {name!r} has no attribute {wanted!r}")
            return _follow(f"{name}:{wanted}")

        vars(module)["__getattr__"] = attribute
        if module.__spec__ and (loader := module.__spec__.loader_state):
            module.__loader__ = module.__spec__.loader = loader
            loader.exec_module(module)


def _follow(old: str) -> Any:
    # The third frame is the caller's own, since warnings pass over those of the import system.
    message = f"{old} has moved to {MOVED[old]}".replace(":", ".")
    warnings.warn(message, DeprecationWarning, stacklevel=3)
    module, _, name = MOVED[old].partition(":")
    return getattr(import_module(module), name) if name else import_module(module)
