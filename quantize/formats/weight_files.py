"""Chooses a repo's weight files as transformers does, and lists the tensors in them."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from quantize.formats.safetensors_header import FIRST_READ, read_header
from quantize.formats.small_files import CONFIG, IS_LFS_POINTER, LFS_POINTER_PREFIX, parse_object, read_files
from quantize.formats.tensors import MalformedFileError, Tensor, brief, brief_list
from quantize.formats.torch_pickle import read_torch_file
from storage.source import Source, read_range
from submission.errors import RefusedError, refuse_if_any
from submission.sources import ADAPTER_CONFIG, has_weights

_REMEDY = "Upload it, or pin the revision to a complete commit."
_INDEX = ".index.json"
# In the order in which transformers looks for them.
_ENTRY_FILES = ("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}")
_MAX_PROBLEMS = 8
_MAX_NAME = 512


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    # True if earlier releases chose other tensors from these files, so that their artifact must not be reused.
    was_misread: bool = False


def require_weight_files(source: Source) -> None:
    """Raises if the file names show that the repo holds no whole checkpoint, and says what it holds instead."""
    if has_weights(source.files) or _named_in_config(source):
        return
    if adapters := [name for name in source.files if name.startswith("adapter_")]:
        lacks = "" if ADAPTER_CONFIG in source.files else f", without its {ADAPTER_CONFIG}"
        found = f"holds only an adapter ({brief_list(adapters)}){lacks}. Merge it into its base, and submit the result"
    elif gguf := [name for name in source.files if name.lower().endswith(".gguf")]:
        found = f"holds only GGUF files ({brief_list(gguf)}). Submit the repo that they were converted from"
    elif other := [name for name in source.files if name.endswith((".safetensors", ".pt", ".pth", ".onnx", ".h5"))]:
        found = f"has weights only under names that transformers ignores ({brief_list(other)}). Use save_pretrained"
    else:
        found = "has no weights at its top level: no model.safetensors, pytorch_model.bin or their shards. Upload them"
    raise RefusedError(f"{source.label} {found}.")


def find_weights(source: Source) -> Weights:
    """Chooses the weights as `from_pretrained` does. If that would find none, a complete set of shards will do."""
    usual = next((name for name in _ENTRY_FILES if name in source.files), None)
    if entry := _named_in_config(source) or usual:
        weights = _from_index(source, entry) if entry.endswith(_INDEX) else Weights(read_tensors(source, [entry]))
        hides_shards = entry.startswith("pytorch_model.") and bool(_shard_sets(source, "model", "safetensors"))
        return Weights(weights.tensors, weights.was_misread or entry != usual or hides_shards)
    if shards := _complete_shards(source, "model", "safetensors") or _complete_shards(source, "pytorch_model", "bin"):
        return Weights(read_tensors(source, shards))
    found = [name for name in source.files if name.endswith((".safetensors", ".bin"))]
    raise RefusedError(
        f"{source.label} has {brief_list(found) or 'no weights'}, but no model.safetensors and no index that says "
        "which files make up the model. Save it with save_pretrained."
    )


def _named_in_config(source: Source) -> str | None:
    """Returns the file that config.json names as `transformers_weights`, which overrides the usual names."""
    config = parse_object(source.label, CONFIG, read_files(source, (CONFIG,)).get(CONFIG, b"{}"))
    if (name := config.get("transformers_weights")) is None:
        return None
    found = f"{source.label}: config.json gives transformers_weights as {brief(name)}"
    if not isinstance(name, str) or not name.endswith((".safetensors", f".safetensors{_INDEX}")):
        raise RefusedError(f"{found}, which is neither a safetensors file nor an index of them. Remove the key.")
    if name not in source.files:
        raise RefusedError(f"{found}, but there is no such file beside it. Upload the file, or remove the key.")
    return name


def _shard_sets(source: Source, stem: str, suffix: str) -> dict[int, dict[int, str]]:
    """Groups the numbered shards by the total that their names state."""
    sets: dict[int, dict[int, str]] = {}
    for name in source.files:
        if match := re.fullmatch(rf"{stem}-([0-9]{{1,5}})-of-([0-9]{{1,6}})\.{suffix}", name):
            sets.setdefault(int(match[2]), {})[int(match[1])] = name
    return sets


def _complete_shards(source: Source, stem: str, suffix: str) -> list[str]:
    sets = _shard_sets(source, stem, suffix)
    complete = [shards for count, shards in sets.items() if len(shards) >= count]
    if len(complete) > 1:
        firsts = [min(shards.values()) for shards in complete]
        raise RefusedError(
            f"{source.label} has {len(complete)} complete sets of shards ({brief_list(firsts)}) "
            "and no index that says which is the model. Delete the stale set."
        )
    if sets and not complete:
        count, shards = max(sets.items(), key=lambda item: len(item[1]))
        absent = [f"{stem}-{n:05}-of-{count:05}.{suffix}" for n in range(1, count + 1) if n not in shards]
        raise RefusedError(
            f"{source.label} has {len(shards)} of {count} shards, and lacks {brief_list(absent)}. {_REMEDY}"
        )
    return sorted(complete[0].values()) if complete else []


def _from_index(source: Source, index: str) -> Weights:
    """Reads the shards that an index names. As in transformers, the last shard that holds a tensor wins."""
    weight_map = parse_object(source.label, index, read_files(source, (index,))[index]).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise RefusedError(f"{source.label}: {index} has no weight_map from tensors to files. Save the model again.")
    files = sorted(set(weight_map.values()))
    if outside := [file for file in files if re.search(r"[/\\:\0]|^\.\.?$", file)]:
        raise RefusedError(
            f"{source.label}: {index} names {brief_list(outside)}, outside its own folder. Put the shards beside it."
        )
    if absent := [file for file in files if file not in source.files]:
        raise RefusedError(f"{index} names {brief_list(absent)}, which {source.label} does not have. {_REMEDY}")
    if foreign := [file for file in files if not file.endswith((".safetensors", ".bin"))]:
        raise RefusedError(
            f"{source.label}: {index} names {brief_list(foreign)}, which is no shard. Save the model again."
        )
    headers = _read_headers(source, files)
    tensors = {name: tensor for file in files for name, tensor in headers[file].items()}
    is_consistent = all(name in headers[file] for name, file in weight_map.items())
    return Weights(tensors, is_consistent and any(tensors[name].file != file for name, file in weight_map.items()))


def read_tensors(source: Source, files: list[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file, header in _read_headers(source, files).items():
        if twice := [name for name in header if name in tensors]:
            raise RefusedError(
                f"{source.label}: {brief(twice[0])} is in both {tensors[twice[0]].file} and {file}, and no index says "
                "which counts. Upload the shards of one and the same save."
            )
        tensors |= header
    return tensors


def _read_headers(source: Source, files: list[str]) -> dict[str, dict[str, Tensor]]:
    with ThreadPoolExecutor(source.max_readers) as pool:
        results = dict(zip(files, pool.map(partial(_read_one_header, source), files), strict=True))
    refuse_if_any(source.label, [result for result in results.values() if isinstance(result, str)][:_MAX_PROBLEMS])
    return {file: result for file, result in results.items() if not isinstance(result, str)}


def _read_one_header(source: Source, file: str) -> dict[str, Tensor] | str:
    """Returns a file's tensors, or a message that says what is wrong with it."""
    size, read = source.files[file], partial(read_range, source, file)
    first_bytes = read(0, min(size, FIRST_READ))
    try:
        if first_bytes.startswith(LFS_POINTER_PREFIX):
            raise MalformedFileError(IS_LFS_POINTER)
        tensors = (read_header if file.endswith(".safetensors") else read_torch_file)(file, size, first_bytes, read)
        if len(longest := max(tensors, key=len, default="")) > _MAX_NAME:
            raise MalformedFileError(f"has a tensor name of {len(longest):,} characters, and the limit is {_MAX_NAME}")
        return tensors
    except MalformedFileError as error:
        remedy = "Upload it again." if file.endswith(".safetensors") else "Upload the weights again, as safetensors."
        return f"{brief(file)} {error}. {remedy}"
