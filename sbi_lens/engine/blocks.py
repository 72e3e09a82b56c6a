"""Maps work over numbered blocks, with receipts, so that a stopped run resumes."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sbi_lens.engine.cluster import available_cores, local_cluster
from sbi_lens.engine.files import read_json, write_json
from sbi_lens.engine.progress import progress_bar
from sbi_lens.errors import InputError

Receipt = dict[str, Any]
Block = TypeVar("Block")


def receipt_path(folder: Path, block: int) -> Path:
    return folder / f"{block}.json"


def finished_blocks(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("*.json") if path.stem.isdigit())


def map_blocks(
    work: Callable[[Block], Receipt],
    blocks: Sequence[Block],
    receipts: Path,
    workers: int | None,
    description: str,
) -> list[Receipt]:
    """Run `work` for every block that has no receipt yet, and return all receipts.

    A receipt is written only after its work has ended, so work must be safe to repeat. With
    `workers=0` it is done in this process, and with None on as many workers as there are cores.
    """
    n_blocks = len(blocks)
    todo = {i: block for i, block in enumerate(blocks) if not receipt_path(receipts, i).exists()}
    if workers is not None and workers < 0:
        raise InputError(f"The number of workers cannot be {workers}.")
    workers = min(available_cores() if workers is None else workers, len(todo))
    with progress_bar(description, n_blocks) as show:
        show(n_blocks - len(todo))
        finished = (
            _on_cluster(work, todo, workers) if workers else ((i, work(b)) for i, b in todo.items())
        )
        for done, (block, receipt) in enumerate(finished, n_blocks - len(todo) + 1):
            write_json(receipt_path(receipts, block), receipt)
            show(done)
    return [read_json(receipt_path(receipts, block)) for block in range(n_blocks)]


def _on_cluster(
    work: Callable[[Block], Receipt], blocks: dict[int, Block], workers: int
) -> Iterator[tuple[int, Receipt]]:
    from distributed import as_completed

    with local_cluster(workers) as client:
        futures = client.map(work, list(blocks.values()), key="block", pure=False)
        block_of = dict(zip(futures, blocks, strict=True))
        for future, receipt in as_completed(futures, loop=client.loop, with_results=True):
            yield block_of[future], receipt
