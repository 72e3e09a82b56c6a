"""Dask's TLS, made to outlive a broken connection.

With OpenSSL 3.4 and later, a failed write leaves its error in the thread's queue, and Python then
blames it on the next socket that has to wait (python/cpython#148594). So a worker that died would
cut the scheduler off from the driver.
"""

import ssl
from contextlib import suppress
from typing import Any

from distributed import Security

_SPARE = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _empty_error_queue() -> None:
    with suppress(ssl.SSLError):
        _SPARE.set_ciphers("")  # Python has no call for it, but empties the queue when this fails


class _Socket(ssl.SSLSocket):
    def read(self, *arguments: Any, **options: Any) -> Any:
        _empty_error_queue()
        return super().read(*arguments, **options)

    def send(self, *arguments: Any, **options: Any) -> int:
        _empty_error_queue()
        return super().send(*arguments, **options)


class Keys(Security):
    def _get_tls_context(self, tls: dict[str, Any], purpose: ssl.Purpose) -> ssl.SSLContext | None:
        if context := super()._get_tls_context(tls, purpose):
            context.sslsocket_class = _Socket
        return context
