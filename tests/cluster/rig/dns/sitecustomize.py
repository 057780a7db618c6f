"""A stand-in for DNS, in each Python with this folder on its path: the cluster's names lead to the stand-in proxy."""

import os
import socket
import sys

_resolve = socket.getaddrinfo


def _getaddrinfo(host, port, *arguments, **options):
    if isinstance(host, str) and host.endswith((".svc.cluster.local", ".svc", ".test")):
        if not host.endswith(tuple(os.environ["STAND_IN_DOMAINS"].split())):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        host, port = "127.0.0.1", int(os.environ["STAND_IN_PROXY"])
    return _resolve(host, port, *arguments, **options)


socket.getaddrinfo = _getaddrinfo

if "router" in sys.orig_argv:  # its event loop has a resolver of its own
    import asyncio

    import uvloop

    uvloop.Loop.getaddrinfo = lambda _, *arguments, **options: asyncio.to_thread(_getaddrinfo, *arguments, **options)
