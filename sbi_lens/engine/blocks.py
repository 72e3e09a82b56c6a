"""Maps work over numbered blocks, with receipts, so that a stopped run resumes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sbi_lens.engine.cluster import available_cores, local_cluster
from sbi_lens.engine.files import read_json, write_json
from sbi_lens.engine.progress import progress_bar

Receipt = dict[str, Any]


def receipt_path(folder: Path, block: int) -> Path:
    return folder / f"{block}.json"


def map_blocks(
    work: Callable[[int], Receipt],
    n_blocks: int,
    receipts: Path,
    workers: int | None,
    description: str,
) -> list[Receipt]:
    """Run `work` for every block that has no receipt yet, and return all receipts.

    A receipt is written only after its work has ended, so work must be safe to repeat. With
    `workers=0` it is done in this process, and with None on as many workers as there are cores.
    """
    todo = [block for block in range(n_blocks) if not receipt_path(receipts, block).exists()]
    workers = min(available_cores() if workers is None else workers, len(todo))
    with progress_bar(description, n_blocks) as show:
        show(n_blocks - len(todo))
        finished = _on_cluster(work, todo, workers) if workers else ((b, work(b)) for b in todo)
        for done, (block, receipt) in enumerate(finished, n_blocks - len(todo) + 1):
            write_json(receipt_path(receipts, block), receipt)
            show(done)
    return [read_json(receipt_path(receipts, block)) for block in range(n_blocks)]


def _on_cluster(
    work: Callable[[int], Receipt], blocks: list[int], workers: int
) -> Iterator[tuple[int, Receipt]]:
    from distributed import as_completed

    with local_cluster(workers) as client:
        futures = client.map(work, blocks, key="block")
        block_of = dict(zip(futures, blocks, strict=True))
        for future, receipt in as_completed(futures, loop=client.loop, with_results=True):
            yield block_of[future], receipt
