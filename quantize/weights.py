"""Which of a repo's files are the model's weights, and the tensors in them."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from quantize.documents import check_not_a_pointer, parse_object, read_files
from quantize.headers import FIRST_READ, read_header
from quantize.tensors import MalformedError, Tensor, shown, some
from storage.source import Source, read_range
from submission.errors import RefusedError, refuse
from submission.sources import ADAPTER_CONFIG, has_weights

_PIN = "Upload it, or pin the revision to a complete commit."
# In the order in which transformers looks for them.
_FORMATS = (("model", "safetensors"), ("pytorch_model", "bin"))
_MOST_PROBLEMS = 8


def check_has_weights(source: Source) -> None:
    """Explains, from the names alone, a repo that holds something else than a whole checkpoint."""
    if has_weights(source.files):
        return
    if adapters := [name for name in source.files if name.startswith("adapter_")]:
        lacks = "" if ADAPTER_CONFIG in source.files else f", without its {ADAPTER_CONFIG}"
        found = f"holds only an adapter ({some(adapters)}){lacks}. Merge it into its base model, and submit the result"
    elif gguf := [name for name in source.files if name.lower().endswith(".gguf")]:
        found = f"holds only GGUF files ({some(gguf)}). Submit the repo that they were converted from"
    elif other := [name for name in source.files if name.endswith((".safetensors", ".pt", ".pth", ".onnx", ".h5"))]:
        found = f"has weights only under names that transformers ignores ({some(other)}). Use save_pretrained"
    else:
        found = (
            "has no weights at its top level: no model.safetensors, pytorch_model.bin or shards of them. Upload them"
        )
    raise RefusedError(f"{source.label} {found}.")


def find_tensors(source: Source) -> dict[str, Tensor]:
    for stem, ending in _FORMATS:
        single, index = f"{stem}.{ending}", f"{stem}.{ending}.index.json"
        if single in source.files:
            return _merged(source, [single])
        if index in source.files:
            return _indexed(source, index)
        if shards := _shard_set(source, stem, ending):
            return _merged(source, shards)
    found = [name for name in source.files if name.endswith((".safetensors", ".bin"))]
    raise RefusedError(
        f"{source.label} has {some(found) or 'no weights'}, but no model.safetensors and no index that says which "
        "files make up the model. Save it with save_pretrained."
    )


def tensors_in(source: Source, file: str) -> dict[str, Tensor]:
    return _merged(source, [file])


def _shard_set(source: Source, stem: str, ending: str) -> list[str]:
    """The one complete set of numbered shards."""
    sets: dict[int, dict[int, str]] = {}
    for name in source.files:
        if match := re.fullmatch(rf"{stem}-([0-9]{{1,5}})-of-([0-9]{{1,6}})\.{ending}", name):
            sets.setdefault(int(match[2]), {})[int(match[1])] = name
    complete = [shards for count, shards in sets.items() if len(shards) >= count]
    if len(complete) > 1:
        raise RefusedError(
            f"{source.label} has {len(complete)} complete sets of shards ({some([min(s.values()) for s in complete])}) "
            "and no index that says which is the model. Delete the stale set."
        )
    if sets and not complete:
        count, shards = max(sets.items(), key=lambda item: len(item[1]))
        absent = [f"{stem}-{n:05}-of-{count:05}.{ending}" for n in range(1, count + 1) if n not in shards]
        raise RefusedError(f"{source.label} has {len(shards)} of {count} shards, and lacks {some(absent)}. {_PIN}")
    return sorted(complete[0].values()) if complete else []


def _indexed(source: Source, index: str) -> dict[str, Tensor]:
    places = parse_object(source.label, index, read_files(source, (index,))[index]).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(file, str) for file in places.values()):
        raise RefusedError(f"{source.label}: {index} has no weight_map from tensors to files. Save the model again.")
    files = sorted(set(places.values()))
    if outside := [file for file in files if re.search(r"[/\\:\0]|^\.\.?$", file)]:
        raise RefusedError(
            f"{source.label}: {index} names {some(outside)}, outside its own folder. Put the shards beside the index."
        )
    if absent := [file for file in files if file not in source.files]:
        raise RefusedError(f"{index} names {some(absent)}, which {source.label} does not have. {_PIN}")
    if foreign := [file for file in files if not file.endswith((".safetensors", ".bin"))]:
        raise RefusedError(f"{source.label}: {index} names {some(foreign)}, which is no shard. Save the model again.")
    headers = _headers(source, files)
    if lost := [name for name, file in places.items() if name not in headers[file]]:
        raise RefusedError(
            f"{source.label}: {index} lists {some(lost)}, but {shown(places[lost[0]])} does not hold "
            f"{'it' if len(lost) == 1 else 'the first'}. Upload the index and the shards of one and the same save."
        )
    unlisted = {name: tensor for header in headers.values() for name, tensor in header.items()}
    return unlisted | {name: headers[file][name] for name, file in places.items()}


def _merged(source: Source, files: list[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file, header in _headers(source, files).items():
        if twice := [name for name in header if name in tensors]:
            raise RefusedError(
                f"{source.label}: {shown(twice[0])} is in both {tensors[twice[0]].file} and {file}, and no index says "
                "which counts. Upload the shards of one and the same save."
            )
        tensors |= header
    return tensors


def _headers(source: Source, files: list[str]) -> dict[str, dict[str, Tensor]]:
    with ThreadPoolExecutor(source.streams) as pool:
        results = dict(zip(files, pool.map(partial(_header, source), files), strict=True))
    refuse(source.label, [result for result in results.values() if isinstance(result, str)][:_MOST_PROBLEMS])
    return {file: result for file, result in results.items() if not isinstance(result, str)}


def _header(source: Source, file: str) -> dict[str, Tensor] | str:
    """A file's tensors, or what is wrong with it."""
    size, read = source.files[file], partial(read_range, source, file)
    start = read(0, min(size, FIRST_READ))
    try:
        check_not_a_pointer(start)
        if file.endswith(".safetensors"):
            return read_header(file, size, start, read)
        from quantize.pickles import read_pickled

        return read_pickled(file, size, start, read)
    except MalformedError as error:
        remedy = "Upload it again." if file.endswith(".safetensors") else "Upload the weights again, as safetensors."
        return f"{shown(file)} {error}. {remedy}"
