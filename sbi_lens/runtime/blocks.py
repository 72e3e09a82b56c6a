"""Maps work over numbered blocks, with receipts, so that a stopped run resumes."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from sbi_lens.runtime.cluster_settings import Workers
from sbi_lens.runtime.files import Place, json_or_empty, write_json
from sbi_lens.runtime.progress import progress_bar

Receipt = dict[str, Any]


def receipt_path[Folder: Place](folder: Folder, block: int) -> Folder:
    return folder / f"{block}.json"  # type: ignore[return-value]


def finished_blocks(folder: Place) -> list[int]:
    stems = (path.stem for path in folder.glob("*.json"))
    return sorted(int(stem) for stem in stems if stem.isdecimal() and stem == str(int(stem)))


def map_blocks[Block](
    work: Callable[[Block], Receipt],
    blocks: Sequence[Block] | Mapping[int, Block],
    receipts: Place,
    workers: Workers,
    description: str,
) -> list[Receipt]:
    """Run `work` for every block that has no receipt yet, and return all receipts.

    A receipt is written only after its work has ended, so work must be safe to repeat, even while
    a worker that was given up for dead is still at it.
    """
    found, numbered = {}, blocks if isinstance(blocks, Mapping) else dict(enumerate(blocks))
    for block in (block for block in finished_blocks(receipts) if block in numbered):
        if receipt := json_or_empty(receipt_path(receipts, block)):
            found[block] = receipt
    todo = {i: block for i, block in numbered.items() if i not in found}
    with (
        progress_bar(description, len(blocks)) as show,
        closing(_results(work, todo, workers)) as results,
    ):
        show(len(found))
        for block, receipt in results:
            write_json(receipt_path(receipts, block), receipt)
            found[block] = receipt
            show(len(found))
    return [found[block] for block in numbered]


def _results[Block](
    work: Callable[[Block], Receipt], blocks: dict[int, Block], workers: Workers
) -> Generator[tuple[int, Receipt], None, None]:
    if blocks and workers.count != 0:
        from sbi_lens.runtime.dispatch import dispatch

        yield from dispatch(work, blocks, workers)
    else:
        yield from ((number, work(block)) for number, block in blocks.items())
