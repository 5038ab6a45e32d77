"""Saves nested values with tensors as a directory: atomically, checksummed, and without pickle.

manifest.json         the format's name and version, and the CRC-32 of each other file
state.json            the values; {"tensor": NAME} encodes a tensor and {"tuple": [...]} a tuple
tensors.safetensors   the tensors, by NAME
"""

import json
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from clipld.errors import InputError, TrainingError, summarize_error
from clipld.runtime.atomic_write import write_directory_atomically

MANIFEST_FILE, STATE_FILE, TENSORS_FILE = "manifest.json", "state.json", "tensors.safetensors"


class CorruptCheckpointError(InputError):
    """A saved state is incomplete, or fails its checksum."""


class UnreadableCheckpointError(TrainingError):
    """An I/O error prevented the verification of a saved state, which may well be intact."""


def save_state(state: Any, directory: Path, format_name: str, version: int) -> None:
    tensors: dict[str, Tensor] = {}
    encoded = _encode_value(state, "", tensors)
    with write_directory_atomically(directory) as staging:
        (staging / STATE_FILE).write_text(json.dumps(encoded, indent=1), encoding="utf-8")
        write_tensors(tensors, staging / TENSORS_FILE)
        checksums = {name: _compute_crc32(staging / name) for name in (STATE_FILE, TENSORS_FILE)}
        manifest = {"format": format_name, "version": version, "crc32": checksums}
        (staging / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def load_state(directory: Path, format_name: str, version: int) -> Any:
    try:
        _verify_state(directory, format_name, version)
        encoded = json.loads((directory / STATE_FILE).read_bytes())
        return _decode_value(encoded, load_file(directory / TENSORS_FILE))
    except (OSError, ValueError, LookupError, SafetensorError) as error:
        if isinstance(error, InputError):
            raise
        message = f"The {format_name} {directory} cannot be read: {summarize_error(error)}."
        raise UnreadableCheckpointError(message) from None


def _verify_state(directory: Path, format_name: str, version: int) -> None:
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        if manifest["format"] != format_name:
            raise ValueError(f"its format is {manifest['format']!r}")
        check_format_version(directory, manifest["version"], version)
        for name in (STATE_FILE, TENSORS_FILE):
            actual, expected = _compute_crc32(directory / name), manifest["crc32"][name]
            if actual != expected:
                raise ValueError(f"CRC-32 of {name} is {actual:08x}, expected {expected:08x}")
    except InputError:
        raise
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        message = f"Corrupt {format_name} {directory}: {summarize_error(error)}."
        raise CorruptCheckpointError(message) from None


def check_format_version(path: Path, version: int, max_version: int) -> None:
    if version > max_version:
        raise InputError(f"{path} has format version {version}, from a newer clipld. Upgrade it.")


def write_tensors(
    tensors: Mapping[str, Tensor], file: Path, metadata: dict[str, str] | None = None
) -> None:
    unshared, storages = {}, set()
    for name, tensor in tensors.items():
        # A tied weight is stored under each of its names; safetensors rejects shared storage.
        storage = tensor.untyped_storage().data_ptr()
        tensor = tensor.detach().contiguous()
        unshared[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    save_file(unshared, file, metadata)
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def _encode_value(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, Mapping):
        return {key: _encode_value(item, f"{path}/{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_encode_value(item, f"{path}/{i}", tensors) for i, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value


def _decode_value(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"tensor": str(name)} if len(value) == 1:
            return tensors[name]
        case {"tuple": list(items)} if len(value) == 1:
            return tuple(_decode_value(items, tensors))
        case dict():
            return {key: _decode_value(item, tensors) for key, item in value.items()}
        case list():
            return [_decode_value(item, tensors) for item in value]
    return value


def _compute_crc32(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        for block in iter(partial(stream.read, 1 << 22), b""):
            crc = zlib.crc32(block, crc)
    return crc
