import os
import random
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest
import torch
from distributed import Client
from kills import disturbed_run

import sbi_lens
from sbi_lens.errors import InputError
from sbi_lens.runtime.blocks import finished_blocks, map_blocks
from sbi_lens.runtime.cluster import own_cluster
from sbi_lens.runtime.simulator import simulate_rows
from sbi_lens.runtime.store import Store
from sbi_lens.workflows.clusters import choose_workers

SETTINGS = Path(__file__).parents[2] / "cluster"
slurm = pytest.mark.skipif(
    not os.environ.get("SBI_LENS_TEST_SLURM"),
    reason="SBI_LENS_TEST_SLURM is not set: see .ci/slurm",
)


def assert_same(store, simulator):
    expected = simulate_rows(simulator, 0, 0, store.n_rows)
    torch.testing.assert_close(store.read(), expected, rtol=0, atol=0, equal_nan=True)


def test_workers_write_what_a_serial_run_does_from_a_script_with_no_main_guard(tmp_path, paper):
    script = tmp_path / "script.py"
    script.write_text(
        "import sbi_lens\nsbi_lens.simulate('sonnenfeld2021', 100_001, out='s', workers=3)\n"
    )
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True, timeout=200)
    store = Store.open(tmp_path / "s")
    assert_same(store, paper.simulator("survey"))
    rows = torch.stack([store.read()[name] for name in ("log_mstar", "theta_1", "r_eff")], 1)
    assert len(np.unique(rows, axis=0)) == 100_001
    assert sorted(path.name for path in tmp_path.iterdir()) == ["s", "script.py"]


@pytest.mark.slow
def test_killing_workers_and_the_driver_changes_no_bit(tmp_path, paper):
    """benchmarks/kills.py does it twenty times."""
    killed = disturbed_run("sonnenfeld2021", 1_000_001, tmp_path / "s", 3, random.Random(1))
    assert sorted(set(killed)) == ["driver", "worker"]
    assert_same(Store.open(tmp_path / "s"), paper.simulator("survey"))
    assert not list((tmp_path / "s").rglob("*.partial"))


@pytest.fixture(scope="module")
def client():
    with own_cluster(1) as client:
        yield client


def test_a_cluster_listens_on_loopback_wants_a_key_and_serves_no_page(client):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    hosts = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}
    scheduler = client.cluster.scheduler
    anonymous = ssl.create_default_context()
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    with (
        pytest.raises((ssl.SSLError, ConnectionError)),
        anonymous.wrap_socket(socket.create_connection(("127.0.0.1", scheduler.port), 30)) as link,
    ):
        link.recv(1)
    with pytest.raises(HTTPError, match="404"):
        build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{scheduler.http_server.port}/health")


def test_an_existing_scheduler_is_used_and_left_running(client, tmp_path):
    keys = client.security.get_tls_config_for_role("client")
    lines = ['scheduler = "existing"', f'address = "{client.scheduler.address}"']
    for name in ("ca_file", "cert", "key"):
        (tmp_path / name).write_text(keys[name])
        lines.append(f'{name} = "{name}"')
    (tmp_path / "c.toml").write_text("\n".join(lines))
    workers = choose_workers(None, tmp_path / "c.toml", "cpu")
    receipts = map_blocks(
        lambda n: {"pid": os.getpid(), "n": n}, range(20), tmp_path / "a", workers, ""
    )
    assert receipts == [{"pid": client.submit(os.getpid).result(), "n": n} for n in range(20)]
    with pytest.raises(ZeroDivisionError):
        map_blocks(lambda n: {"n": 1 / (n - 5)}, range(20), tmp_path / "b", workers, "")
    assert 5 not in finished_blocks(tmp_path / "b")
    assert isinstance(client, Client) and client.status == "running"


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("slurm", ["#SBATCH --cpus-per-task=4", "#SBATCH --mem=8G", "#SBATCH -t 01:00:00"]),
        ("slurm-gpu", ["#SBATCH --gres=gpu:1", "--lifetime 7080s"]),
        ("pbs", ["#PBS -l select=1:ncpus=4:mem=8", "#PBS -l walltime=01:00:00", "#PBS -V"]),
        ("sge", ["#$ -l h_rt=01:00:00", "#$ -l m_mem_free=2G", "#$ -V"]),
        ("lsf", ["#BSUB -W 1:00\n", "#BSUB -n 4"]),
        ("htcondor", ["MY.DaskWorkerCores = 1", "Executable = /bin/sh", "getenv = True"]),
    ],
)
def test_each_schedulers_script(name, lines, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = sbi_lens.job_script(SETTINGS / f"{name}.toml")
    for line in [*lines, "--tls-key", "--nthreads 1", "OMP_NUM_THREADS=1", "--no-dashboard"]:
        assert line in script
    assert "export MALLOC_MMAP_MAX_=0" in script
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"walltime": "1h"}, "walltime"),
        ({"job": 3}, "Did you mean jobs"),
        ({"options": {"partition": "a"}}, "partition"),
        ({"options": {"queue": "short\necho hello"}}, "queue has a line break"),
        ({"options": {"security": False}}, "cannot set security"),
        ({"scheduler": "existing", "address": "tls://127.0.0.1:1"}, "ca_file and cert"),
    ],
)
def test_a_wrong_cluster_file_is_explained(values, message):
    with pytest.raises(InputError, match=message):
        sbi_lens.job_script({"scheduler": "slurm"} | values)


@pytest.fixture
def jobs(tmp_path):
    return {"scheduler": "slurm", "jobs": 1, "host": "127.0.0.1", "folder": str(tmp_path / "jobs")}


@slurm
@pytest.mark.slow
def test_slurm_replaces_jobs_that_expire_while_simulating(jobs, tmp_path):
    def slowly(parameters, rng):
        time.sleep(0.1)
        return {"x": rng.normal(parameters["a"])}

    config = sbi_lens.CustomConfig(
        simulator={"function": slowly, "batch_size": 2}, prior={"a": {"uniform": (0, 1)}}
    )
    jobs |= {"walltime": "00:00:20", "cores": 2}
    store = sbi_lens.simulate(config, 400, out=tmp_path / "s", cluster=jobs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "sleep", lambda _: None)
        assert_same(store, config.simulator("training"))
    assert len(list(tmp_path.glob("jobs/*/*.err"))) > 1
    assert not list(tmp_path.glob("jobs/*/keys"))


@slurm
@pytest.mark.slow
def test_slurm_simulates_and_fits_images_as_one_process_does(jobs, tmp_path, park):
    store = sbi_lens.simulate(park, 16, out=tmp_path / "s", cluster=jobs)
    assert_same(store, park.simulator("survey"))
    # The first job is ended by Slurm, with no warning, once it has fitted two lenses.
    second, once = tmp_path / "there/lenses/1.json", tmp_path / "once"
    ending = f"until [ -e {second} ]; do sleep 0.1; done; scancel -f -s KILL $SLURM_JOB_ID"
    jobs["prologue"] = [f"if mkdir {once}; then ({ending}) & fi"]
    there = sbi_lens.fit_images(store.path, out=tmp_path / "there", config=park, cluster=jobs)
    here = sbi_lens.fit_images(store.path, out=tmp_path / "here", config=park, workers=0)
    assert there.lenses.drop(columns="seconds").equals(here.lenses.drop(columns="seconds"))
    assert len(list(tmp_path.glob("jobs/*/*.err"))) == 1 + 2


@slurm
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"python": "/no/such/python"}, "no worker arrives. Read their logs in .*jobs"),
        ({"options": {"queue": "none"}}, "sbatch did not take the job(.|\n)*invalid partition"),
        ({"options": {"job_extra_directives": ["--hold"]}, "wait_hours": 0.0005}, "No worker has"),
    ],
)
def test_slurm_says_why_no_worker_comes(jobs, tmp_path, quick, change, message):
    with pytest.raises(InputError, match=message):
        sbi_lens.simulate(quick, 10, out=tmp_path / "s", cluster=jobs | change)
    held = subprocess.run(["squeue", "-h", "-t", "PD", "-o", "%r"], capture_output=True, text=True)
    assert "Held" not in held.stdout


def pending(name):
    line = ["squeue", "-h", "-t", "PD", "-n", name, "-o", "%i"]
    return subprocess.run(line, capture_output=True, text=True).stdout.split()


@slurm
def test_slurm_jobs_that_are_cancelled_or_held_while_pending_are_replaced(jobs, tmp_path, capsys):
    """The jobs also have spaces in their paths, and must get the allocator's settings."""

    def interfere():
        seen = []
        for command in ("scancel {}", "scontrol hold {}", "scontrol update JobId={} StartTime=now"):
            while not (new := [job for job in pending("meddled") if job not in seen]):
                time.sleep(0.2)
            seen += new
            subprocess.run(command.format(new[0]).split(), check=True)

    python = tmp_path / "my python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    jobs |= {"python": str(python), "folder": str(tmp_path / "my jobs"), "wait_hours": 0.02}
    jobs["options"] = {"job_name": "meddled", "job_extra_directives": ["--begin=now+600"]}
    threading.Thread(target=interfere, daemon=True).start()
    workers = choose_workers(None, jobs, "cpu")
    (found,) = map_blocks(
        lambda _: {k: v for k, v in os.environ.items() if "MALLOC" in k},
        [0],
        tmp_path / "done",
        workers,
        "",
    )
    assert (found["MALLOC_TRIM_THRESHOLD_"], found["MALLOC_MMAP_MAX_"]) == (str(2**30), "0")
    said = capsys.readouterr().err
    assert "has left the queue" in said and "is held (JobHeld" in said
    assert len(list(tmp_path.glob("my jobs/*/*.err"))) == 1


@slurm
def test_slurm_is_asked_seldom_at_a_submit_limit_and_its_reason_is_shown_once(
    jobs, tmp_path, capsys
):
    log = Path(os.environ["SLURM_CONF"]).with_name("slurmctld.log")
    before = log.read_text().count("over the limit")
    log.with_name("full").touch()
    threading.Timer(8, log.with_name("full").unlink).start()
    jobs |= {"jobs": 2, "options": {"queue": "limited"}}
    workers = choose_workers(None, jobs, "cpu")
    assert len(map_blocks(lambda n: {"n": n}, range(4), tmp_path / "done", workers, "")) == 4
    assert capsys.readouterr().err.count("QOSMaxSubmitJobPerUserLimit") == 1
    assert 1 <= log.read_text().count("over the limit") - before <= 3


def test_lsf_gives_its_reason(jobs, tmp_path, monkeypatch, quick):
    (tmp_path / "bsub").write_text(
        "#!/bin/sh\necho 'No such queue. Job not submitted.' >&2; exit 255"
    )
    (tmp_path / "bsub").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    jobs |= {"scheduler": "lsf", "options": {"use_stdin": True}}
    with pytest.raises(InputError, match="bsub did not take the job: No such queue"):
        sbi_lens.simulate(quick, 10, out=tmp_path / "s", cluster=jobs)
