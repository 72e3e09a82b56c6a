import json
import os
import subprocess
import sys
from typing import ClassVar

import numpy as np
import psutil
import pytest
import torch
import xarray as xr

from sbi_lens.engine.cluster import local_cluster
from sbi_lens.engine.devices import CPU
from sbi_lens.engine.settings import Settings
from sbi_lens.engine.simulator import simulate_rows
from sbi_lens.engine.store import Store, fill_store
from sbi_lens.errors import InputError


class Dice(Settings):
    batch_size: ClassVar[int] = 100
    purpose: str = "dice"

    def __call__(self, random):
        if len(ROLLS) == STOP_AFTER[0]:
            raise KeyboardInterrupt
        ROLLS.append(1)
        x = random.normal(self.batch_size)
        return {"x": x, "root": x.sqrt()}


ROLLS, STOP_AFTER = [], [None]


def fill(path, n=450, seed=0, overwrite=False):
    ROLLS.clear()
    return fill_store(Dice(), n, path, seed=seed, workers=0, device=CPU, overwrite=overwrite)


def assert_whole(store, seed=0):
    expected = simulate_rows(Dice(), seed, 0, store.n_rows)
    torch.testing.assert_close(store.read(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("error")
def test_a_store_opens_in_xarray_and_counts_its_failures(tmp_path):
    store = fill(tmp_path / "s")
    dataset = xr.open_zarr(store.path)
    assert_whole(store)
    assert dataset.sizes == {"row": 450}
    assert dataset.attrs["failed_rows"] == int((dataset["x"] < 0).sum()) > 0


def test_a_stopped_run_resumes_where_it_stopped(tmp_path):
    STOP_AFTER[0] = 4  # one batch names the columns, and three are written
    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path / "s")
    STOP_AFTER[0] = None
    with pytest.raises(InputError, match="unfinished"):
        Store.open(tmp_path / "s")
    store = fill(tmp_path / "s")
    assert len(ROLLS) == 2
    assert_whole(store)


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("damage", ["delete", "empty", "truncate", "flip"])
def test_damage_is_refused_and_repaired(tmp_path, damage, block):
    shard = fill(tmp_path / "s").path / f"x/c.{block}"
    content = shard.read_bytes()
    shard.unlink()
    flipped = content[:40] + bytes([content[40] ^ 1]) + content[41:]
    if damage != "delete":
        shard.write_bytes({"empty": b"", "truncate": content[:-9], "flip": flipped}[damage])
    with pytest.raises(InputError, match=f"block {block} is missing or damaged"):
        Store.open(tmp_path / "s").read()
    assert_whole(fill(tmp_path / "s"))


def test_other_settings_need_overwrite(tmp_path):
    fill(tmp_path / "s")
    with pytest.raises(InputError, match="another seed"):
        fill(tmp_path / "s", seed=1)
    assert_whole(Store.open(tmp_path / "s"))
    assert_whole(fill(tmp_path / "s", seed=1, overwrite=True), seed=1)


def test_overwrite_never_deletes_what_is_not_a_store(tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(InputError, match="not an sbi_lens store"):
        fill(tmp_path, overwrite=True)
    store = fill(tmp_path / "s")
    (store.path / "notes.txt").write_text("precious")
    assert_whole(fill(store.path, seed=1, overwrite=True), seed=1)
    assert (
        (tmp_path / "thesis.tex").read_text()
        == (store.path / "notes.txt").read_text()
        == "precious"
    )


def test_a_newer_format_is_refused(tmp_path):
    metadata = fill(tmp_path / "s").path / "zarr.json"
    content = json.loads(metadata.read_text())
    content["attributes"]["format_version"] += 1
    metadata.write_text(json.dumps(content))
    with pytest.raises(InputError, match="Upgrade"):
        Store.open(tmp_path / "s")


def test_workers_write_what_a_serial_run_does_from_a_script_with_no_main_guard(tmp_path, paper):
    script = tmp_path / "script.py"
    script.write_text(
        "import sbi_lens\nsbi_lens.simulate('sonnenfeld2021', 100_001, out='s', workers=2)\n"
    )
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True, timeout=200)
    found = Store.open(tmp_path / "s").read()
    torch.testing.assert_close(
        found, simulate_rows(paper.simulator("survey"), 0, 0, 100_001), rtol=0, atol=0
    )
    rows = torch.stack([found["log_mstar"], found["theta_1"], found["r_eff"]], 1)
    assert len(np.unique(rows, axis=0)) == 100_001
    assert sorted(path.name for path in tmp_path.iterdir()) == ["s", "script.py"]


def test_the_cluster_listens_on_loopback_only():
    with local_cluster(1) as client:
        assert client.submit(os.getpid).result() != os.getpid()
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}
