"""The one class that stack state names. Its import path, its `kind` attribute and the kinds are a stored format.

`destroy` finds a provider by unpickling this class, without running the program. Everything else may move, as long as
`_FAMILIES` follows it.
"""

from importlib import import_module

from pulumi.dynamic import CreateResult, DiffResult, ReadResult, ResourceProvider, UpdateResult

from components.providers.lifecycle import Properties, ProviderLifecycle

_FAMILIES = {
    "shared": "components.providers.shared",
    "lease": "components.providers.leases",
    "channel": "components.channels.providers",
    "local": "components.local.providers",
    "kubernetes": "components.kubernetes.providers",
    "platform": "components.platform.providers",
}


class Stored(ResourceProvider):
    serialize_as_secret_always = False

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def diff(self, _id: str, olds: Properties, news: Properties) -> DiffResult:
        return DiffResult(changes=self._lifecycle().differs(olds, news), replaces=[])

    def create(self, props: Properties) -> CreateResult:
        return CreateResult(self.kind, self._lifecycle().apply(props))

    def update(self, _id: str, _olds: Properties, news: Properties) -> UpdateResult:
        return UpdateResult(self._lifecycle().update(_olds, news))

    def read(self, id_: str, props: Properties) -> ReadResult:
        outputs = self._lifecycle().read(props)
        return ReadResult(id_, outputs) if outputs else ReadResult("", {})

    def delete(self, _id: str, props: Properties) -> None:
        self._lifecycle().remove(props)

    def _lifecycle(self) -> ProviderLifecycle:
        module = import_module(_FAMILIES[self.kind.partition(":")[0]])
        providers = {getattr(each, "kind", None): each for each in vars(module).values() if isinstance(each, type)}
        return ProviderLifecycle(providers[self.kind])
