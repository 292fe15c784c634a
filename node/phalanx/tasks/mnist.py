"""MNIST (LeCun, Cortes and Burges), or any data set in its four IDX files."""

import gzip
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from phalanx.errors import PhalanxError

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}


def download() -> Path:
    """Fetch and verify the files that the user's cache lacks, and return their folder."""
    import pooch

    cache = pooch.create(path=pooch.os_cache("phalanx") / "mnist", base_url=MIRROR, registry=CHECKSUMS)
    for name in CHECKSUMS:
        try:
            cache.fetch(name)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if isinstance(error, ValueError) else type(error).__name__
            raise PhalanxError(
                f"cannot fetch {MIRROR}{name} ({cause}); set task.data to a folder that holds the four IDX files"
            ) from None
    return Path(cache.abspath)


def read(folder: Path) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The training and test sets: images of shape (n, 1, height, width) in [0, 1], and labels."""
    if not folder.is_dir():
        raise PhalanxError(f"task.data: there is no folder {folder}")
    return _pair(folder, "train"), _pair(folder, "t10k")


def _pair(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    images, labels = _idx(folder, f"{part}-images", 3), _idx(folder, f"{part}-labels", 1)
    if len(images) != len(labels) or not len(labels):
        raise PhalanxError(f"task.data: {folder} has {len(images)} {part} images and {len(labels)} labels")
    return images.unsqueeze(1).float().div_(255), labels.long()


def _idx(folder: Path, stem: str, dimensions: int) -> Tensor:
    # The files circulate both compressed and not, and some unpackers write ".idx3" for "-idx3".
    paths = sorted(path for path in folder.glob(f"{stem}[-.]idx{dimensions}-ubyte*") if path.is_file())
    if not paths:
        raise PhalanxError(f"task.data: {folder} lacks {stem}-idx{dimensions}-ubyte.gz")
    path = paths[0]
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = np.frombuffer(data, ">u4", 1 + dimensions).tolist()
        if magic != 0x800 + dimensions:
            raise ValueError("wrong magic number")
        return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(shape))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise PhalanxError(f"task.data: {path} is not a whole IDX file ({error})") from None
