import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from sbi_lens.runtime.tls import Keys


def connected(keys):
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor() as pool:
        worker = pool.submit(keys.get_connection_args("worker")["ssl_context"].wrap_socket, theirs)
        scheduler = keys.get_listen_args("scheduler")["ssl_context"]
        return scheduler.wrap_socket(ours, server_side=True), worker.result()


def test_a_dead_worker_breaks_no_other_connection():
    keys = Keys.temporary()
    (to_living, living), (to_dead, dead) = connected(keys), connected(keys)
    dead.close()
    with to_living, living, to_dead:
        with pytest.raises(OSError):
            to_dead.send(b"work")
        to_living.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            to_living.recv(1)
