"""Named tensors and a JSON record in one safetensors file, which holds no pickle."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from sbi_lens.errors import InputError
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.files import replacing
from sbi_lens.runtime.formats import Kind, check_header, header


def write_tensors(path: Path, kind: Kind, record: dict[str, Any], tensors: Columns) -> None:
    tensors = {
        name: t.cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, {"sbi_lens": json.dumps(header(kind) | record)}))


def read_tensors(path: Path, kind: Kind) -> tuple[dict[str, Any], Columns]:
    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {}).get("sbi_lens", "{}"))
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not an sbi_lens {kind}, or is damaged: {error}") from None
    check_header(record, kind, path)
    return record, tensors


def holds_tensors(path: Path, kind: Kind) -> bool:
    """Whether we wrote it as this kind, by its opening alone, so that one cut short counts too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(256)
    return b'"sbi_lens"' in opening and json.dumps(f'"kind": "{kind}"')[1:-1].encode() in opening
