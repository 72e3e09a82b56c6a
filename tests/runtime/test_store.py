import errno
import json
import os
import socket
import subprocess
import time
from typing import ClassVar

import psutil
import pytest
import torch
import xarray as xr

import sbi_lens
from sbi_lens.errors import InputError
from sbi_lens.runtime import locks
from sbi_lens.runtime.cluster_settings import Workers
from sbi_lens.runtime.files import locate, write_json
from sbi_lens.runtime.locks import exclusive
from sbi_lens.runtime.settings import Settings
from sbi_lens.runtime.simulator import simulate_rows
from sbi_lens.runtime.store import Store
from sbi_lens.runtime.store_writing import fill_store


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
    return fill_store(Dice(), n, path, seed=seed, workers=Workers(0), overwrite=overwrite)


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
    assert len(ROLLS) == 1 + 2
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


def files_of(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["zarr.json", "x/zarr.json", "receipts/2.json"])
@pytest.mark.parametrize("content", [None, b'{"attri'])
def test_lost_metadata_is_refused_and_restored(tmp_path, name, content):
    path = fill(tmp_path / "s").path
    before = files_of(path)
    (path / name).unlink()
    if content:
        (path / name).write_bytes(content)
    with pytest.raises(InputError, match=r"missing or damaged.*same simulate command"):
        sbi_lens.info(path)
    (path / "x/c.3.abc.partial").write_bytes(b"of a killed worker")
    fill(path)
    assert len(ROLLS) <= 2
    assert files_of(path) == before


@pytest.mark.parametrize("command", [sbi_lens.info, sbi_lens.fit_population, sbi_lens.train])
def test_every_reader_names_the_missing_shard(tmp_path, quick, command):
    path = sbi_lens.simulate(quick, 1000, out=tmp_path / "s").path
    (path / "r_eff/c.0").unlink()
    arguments = (quick, path) if command is sbi_lens.train else (path,)
    with pytest.raises(InputError, match="no shard of r_eff"):
        command(*arguments, **{} if command is sbi_lens.info else {"out": tmp_path / "out"})


def test_a_store_grows_and_never_shrinks(tmp_path):
    fill(tmp_path / "s")
    STOP_AFTER[0] = 3
    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path / "s", 5000)
    STOP_AFTER[0] = None
    assert_whole(fill(tmp_path / "s", 450))  # an extension can be given up
    grown = fill(tmp_path / "s", 777)
    assert len(ROLLS) == 1 + 4
    assert_whole(grown)
    assert xr.open_zarr(grown.path).sizes == {"row": 777}
    with pytest.raises(InputError, match="not shrink"):
        fill(tmp_path / "s", 450)


def test_changed_code_or_another_device_cannot_add_to_a_store(tmp_path, monkeypatch):
    path = fill(tmp_path / "s").path
    on_gpu = Workers(0, device=torch.device("cuda"))
    with pytest.raises(InputError, match="another device"):
        fill_store(Dice(), 900, path, seed=0, workers=on_gpu, overwrite=False)
    roll = Dice.__call__
    monkeypatch.setattr(Dice, "__call__", lambda *a: {k: 2 * v for k, v in roll(*a).items()})
    with pytest.raises(InputError, match="its code or its files have changed"):
        fill(path, 900)


def test_a_store_with_no_device_or_probe_still_opens_and_grows(tmp_path):
    path = fill(tmp_path / "s").path
    content = json.loads((path / "zarr.json").read_text())
    del content["attributes"]["device"], content["attributes"]["probe"]
    write_json(path / "zarr.json", content)
    write_json(path / "receipts/zarr.json", {"zarr_format": 3, "node_type": "group"})
    assert_whole(Store.open(path))
    assert_whole(fill(path, 600))


def test_two_runs_on_one_store_are_refused_and_a_dead_one_is_no_obstacle(tmp_path):
    with exclusive(tmp_path), pytest.raises(InputError, match=f"process {os.getpid()}"):
        fill(tmp_path)
    elsewhere = {"host": "node7", "pid": 1, "born": 0, "time": time.time()}
    write_json(tmp_path / ".lock-a", elsewhere)
    with pytest.raises(InputError, match="on node7"):
        fill(tmp_path)
    write_json(tmp_path / ".lock-a", elsewhere | {"time": time.time() - 600})
    write_json(tmp_path / ".lock-b", elsewhere | {"host": socket.gethostname()})
    assert_whole(fill(tmp_path))
    assert not list(tmp_path.glob(".*"))


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "none", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_a_full_disk_is_foreseen_or_else_survived(small_disk, monkeypatch):
    with pytest.raises(InputError, match=r"needs up to 0\.008 GB"):
        fill(small_disk / "s", 10**6)
    roll = Dice.__call__

    def while_another_fills_the_disk(self, random):
        if len(ROLLS) == 3:
            (small_disk / "other").write_bytes(bytes(psutil.disk_usage(str(small_disk)).free))
        return roll(self, random)

    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(Dice, "__call__", while_another_fills_the_disk)
        fill(small_disk / "s")
    assert raised.value.errno == errno.ENOSPC
    (small_disk / "other").unlink()
    assert_whole(fill(small_disk / "s"))


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    if not (minio := os.environ.get("SBI_LENS_TEST_MINIO")):
        pytest.skip("SBI_LENS_TEST_MINIO does not name a MinIO server to start")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {
        **dict.fromkeys(("MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"), "tester"),
        **dict.fromkeys(("MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"), "only-for-tests"),
        **dict.fromkeys(("MINIO_BROWSER", "MINIO_UPDATE"), "off"),
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    command = [minio, "server", "--address", address, "--certs-dir", tmp_path / "c", tmp_path / "d"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        next(line for line in server.stdout if b"API:" in line)
        locate("s3://lenses").fs.mkdir("lenses")
        yield "s3://lenses"
        server.kill()


def test_a_store_lives_in_an_object_store(bucket, quick, tmp_path):
    address = f"{bucket}/mocks.zarr"
    sbi_lens.simulate(quick, 2000, out=address, seed=3)
    store = sbi_lens.simulate(quick, 40_000, out=address, workers=1, seed=3)
    expected = simulate_rows(quick.simulator("training"), 3, 0, 40_000)
    (store.path / "r_eff/c.1").unlink()
    with pytest.raises(InputError, match="no shard of r_eff"):
        sbi_lens.info(address)
    with exclusive(store.path), pytest.raises(InputError, match="Another run"):
        sbi_lens.simulate(quick, 40_000, out=address, seed=3)
    found = sbi_lens.simulate(quick, 40_000, out=address, seed=3).read()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert xr.open_zarr(address).sizes == {"row": 40_000}
    trained = sbi_lens.train(quick, address, out=tmp_path / "estimator")
    assert trained.estimator.provenance["n_lenses"] == 40_000
    assert sbi_lens.simulate(quick, 50, out=address, overwrite=True).read()["r_eff"].shape == (50,)


def test_a_store_is_refused_without_credentials(quick, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    with socket.create_server(("127.0.0.1", 0)) as own:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{own.getsockname()[1]}")
        with pytest.raises(InputError, match="credentials"):
            sbi_lens.simulate(quick, 10, out="s3://lenses/mocks.zarr")
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()


def test_a_lock_is_renewed_after_a_failed_request(tmp_path, monkeypatch):
    calls = []

    def flaky(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise RuntimeError("as botocore's errors, no OSError")
        write_json(*arguments)

    monkeypatch.setattr(locks, "write_json", flaky)
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.01)
    with exclusive(tmp_path):
        time.sleep(0.5)
    assert len(calls) > 3


def test_the_users_files_among_a_stores_own_stay(tmp_path):
    path = fill(tmp_path / "s").path
    mine = [path / "x/notes.txt", path / "receipts/notes.txt"]
    for file in mine:
        file.write_text("precious")
    fill(path, 600)
    assert_whole(fill(path, seed=1, overwrite=True), seed=1)
    assert all(file.read_text() == "precious" for file in mine)
