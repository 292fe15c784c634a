"""What the callbacks share: a `join` block that is entered and left from separate calls."""

from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from phalanx.errors import PhalanxError
from phalanx.joining import Location, Peer, join


class Guest:
    def __init__(self, run_file: Location, name: str, options: dict[str, Any]) -> None:
        self._run_file, self._name, self._options = run_file, name, options
        self._block = ExitStack()
        self._peer: Peer | None = None

    def enter(self, model: nn.Module, processes: int, loader: object, **defaults: Any) -> None:
        """`defaults` are what the library knows of `join`'s arguments. The user's own come first."""
        if processes > 1:
            raise PhalanxError(f"a site is one process, and the trainer has {processes}; train on one device")
        self.abort(PhalanxError("an earlier training never ended"))
        if "loss" in self._options or not (isinstance(loader, DataLoader) or "sample" in self._options):
            del defaults["step"]
        options = defaults | self._options
        if isinstance(loader, DataLoader) and (options.get("step") or options.get("loss")):
            options.setdefault("sample", _apart(loader))
        self._peer = self._block.enter_context(join(self._run_file, self._name, model, **options))

    def exchange(self, last: bool) -> bool:
        """False if training should stop, because no neighbour is left.

        After the `last` step it leaves at once, so that the library validates and saves the model that all share.
        """
        going = self._peer is None or self._peer.exchange()
        if last:
            self.leave()
        return going

    def leave(self) -> None:
        self._peer = None
        self._block.close()

    def abort(self, error: BaseException) -> None:
        self._peer = None
        self._block.__exit__(type(error), error, None)


def _apart(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader of the same batches, which can be read without disturbing the library's own pass."""
    if isinstance(loader.dataset, IterableDataset):
        size = getattr(loader, "total_batch_size", loader.batch_size)  # Accelerate keeps it under another name.
        return DataLoader(loader.dataset, size, collate_fn=loader.collate_fn)
    if loader.batch_sampler is None:
        return DataLoader(loader.dataset, None, sampler=loader.sampler, collate_fn=loader.collate_fn)
    return DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn)
