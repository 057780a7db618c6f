from tests.quantize.fixtures import _own_digest_cache, hub, llama, pristine, proxy, sizeable  # noqa: F401
