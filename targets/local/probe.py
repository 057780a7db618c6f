"""Asking a server on this machine how it is."""

from http.client import HTTPConnection, HTTPException

from targets.processes import LOOPBACK


def status_of(port: int, path: str, timeout: float = 2) -> int | None:
    """The HTTP status, or None where nothing answers in time. It goes through no proxy."""
    connection = HTTPConnection(LOOPBACK, port, timeout=timeout)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except (OSError, HTTPException):
        return None
    finally:
        connection.close()
