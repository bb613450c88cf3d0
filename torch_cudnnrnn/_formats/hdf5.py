"""The arrays of an HDF5 file, read without trusting what it declares or points to."""

import math
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from .layers import as_weight

MOST_COMPRESSION = 1100  # Deflate cannot do better than about 1032 to 1.


class Arrays:
    """By their paths, with / between the parts even if Keras wrote the file on Windows."""

    def __init__(self, file: h5py.File, file_bytes: int) -> None:
        self._file_bytes = file_bytes
        self.objects: dict[str, Any] = {"": file}
        # This follows no link, and so never leaves the file.
        file.visititems(lambda path, found: self.objects.update({path.replace("\\", "/"): found}))

    def paths(self) -> list[str]:
        return [path for path, found in self.objects.items() if isinstance(found, h5py.Dataset)]

    def read(self, path: str) -> Tensor:
        found = self.objects.get(path)
        if not isinstance(found, h5py.Dataset):
            raise ValueError(f"expected the weight {path}, got a file without it")
        if found.external or found.is_virtual:
            raise ValueError(
                f"expected the weight {path} inside the file, got a pointer to another"
            )
        declared = math.prod(found.shape) * found.dtype.itemsize
        stored = min(found.id.get_storage_size(), self._file_bytes)
        if declared > stored * (MOST_COMPRESSION if found.compression else 1):
            raise ValueError(
                f"the weight {path} declares the shape {list(found.shape)}, "
                f"which its {stored} bytes in the file cannot hold"
            )
        if found.attrs.get("dtype") == "bfloat16":
            return torch.from_numpy(found[()].view(np.int16)).view(torch.bfloat16)
        return as_weight(f"the weight {path}", found[()])


def as_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
