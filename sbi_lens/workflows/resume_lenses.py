"""Which lenses of an earlier fit of images still stand, and the rows that they now have."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sbi_lens.analyses.images.lens_job import UNREADABLE, files_of
from sbi_lens.analyses.images.network_job import NetworkJob
from sbi_lens.cosmography.blinding import MARK, SEALED, is_blinded
from sbi_lens.cosmography.lens_files import ARRAYS, RECEIPTS, SETTINGS
from sbi_lens.cosmography.network_files import BLOCK_ARRAYS, BLOCKS
from sbi_lens.errors import InputError, some_of
from sbi_lens.runtime.blocks import finished_blocks
from sbi_lens.runtime.files import json_or_empty, json_text, real
from sbi_lens.runtime.output import SUMMARY, Output
from sbi_lens.workflows.outputs import earlier
from sbi_lens.workflows.unblind import reseal, withdraw

_AGAIN = "Choose another --out, or start again with --overwrite."


def check_same_fit(output: Output, settings: dict[str, Any], joint: dict[str, Any]) -> None:
    """What only the joint fit uses may change, until it has given a result."""
    begun = json_or_empty(output.path / SETTINGS)
    if (output.holds(RECEIPTS) or output.holds(BLOCKS)) and {
        key: begun.get(key) for key in settings
    } != settings:
        raise InputError(f"{output.path} holds a fit with other settings. {_AGAIN}")
    before = json_or_empty(output.path / SUMMARY).get("settings", {}).get("model", {})
    if any(joint.get(key, value) != value for key, value in before.items()):
        raise InputError(
            f"{output.path} holds a finished fit with other settings for H0 and the population. "
            f"sbi-lens fit h0 {output.path} gives those without fitting its lenses again. {_AGAIN}"
        )


def resume(
    output: Output,
    quick: NetworkJob,
    rows: list[dict],
    blocks: Sequence[tuple[int, Sequence[dict]]],
    settings: dict[str, Any],
    source: object,
    overwrite: bool,
) -> None:
    """Leaves the files of unchanged lenses at their rows, and the network's unchanged `blocks`."""
    job, files, length = quick.job, quick.job.files, output.length(RECEIPTS)
    named = isinstance(source, str | Path) and os.path.relpath(real(source), real(output.path))
    spare = defaultdict(list)
    for row, receipt in ({} if overwrite else files.finished(length)).items():
        if not receipt["status"].startswith((UNREADABLE, "failed")):
            spare[receipt["input"]].append((row, receipt))
    came_from = {}
    for row, lens in enumerate(rows if spare else ()):
        if same := spare[job.fingerprint(lens)]:
            came_from[row] = same.pop(0)[0]
    seen = {} if overwrite else quick.files.finished(output.length(BLOCKS))
    lost = [receipt["name"] for same in spare.values() for _, receipt in same]
    same_lenses = {
        n for n, block in blocks if n in seen and seen[n]["input"] == quick.fingerprint(block)
    }
    standing = {n for n in same_lenses if quick.fitted(seen[n]) == seen[n]["names"]}
    lost += [name for number in set(seen) - same_lenses for name in quick.fitted(seen[number])]
    _check_not_lost(output, lost, rows, named)

    moves = {row: old for row, old in came_from.items() if row != old}
    was_unblinding = output.holds(SEALED) and not is_blinded(output.path)
    if overwrite or moves or blocks or not len(came_from) == len(rows) == length:
        withdraw(output)
    if overwrite:
        output.remove(earlier(output, [MARK]))
    # Moves go by way of rows past all others, so that none lands on a lens that has yet to move.
    end = max(len(rows), length)
    output.reserve(dict.fromkeys((RECEIPTS, ARRAYS), end + len(moves)))
    for row in set(finished_blocks(files.folder)) - set(came_from.values()):
        if row < end:
            files.forget(row)
    for number in set(range(output.length(BLOCKS))) - standing:
        quick.files.forget(number)
    output.reserve(dict.fromkeys((BLOCKS, BLOCK_ARRAYS), len(blocks)))
    output.remove([BLOCKS, BLOCK_ARRAYS], keep=len(blocks))
    output.write(SETTINGS, json_text(settings | {"input": named or None}))
    for offset, (row, old) in enumerate(moves.items()):
        files.move(old, end + offset, rows[row]["name"])
    for offset, row in enumerate(moves):
        files.move(end + offset, row, rows[row]["name"])
    output.remove([RECEIPTS, ARRAYS], keep=len(rows))
    if was_unblinding:
        reseal(output)


def _check_not_lost(output: Output, lost: list[str], rows: list[dict], named: object) -> None:
    """A catalogue may be edited. Another one does not take the place of its fits unasked."""
    fitted = set(lost)
    needed = (file for row in rows if row["name"] in fitted for file in files_of(row))
    if absent := next((file for file in needed if not file.is_file()), None):
        raise InputError(
            f"{absent} does not exist, so its lens's fit in {output.path} would be lost, with "
            f"none in its place. {_AGAIN}"
        )
    before = json_or_empty(output.path / SETTINGS).get("input")
    if before and before == named:
        return
    names = set() if before and named else {row["name"] for row in rows}
    if gone := [name for name in lost if name not in names]:
        raise InputError(
            f"{output.path} holds the fits of another catalogue, which would be lost: "
            f"{some_of(gone, 5)}. {_AGAIN}"
        )
