"""Steady load, for showing that a change loses no request."""

import threading
from contextlib import contextmanager

import requests


@contextmanager
def traffic(ask, clients=1, header="X-Slipway-Revision"):
    """Calls `ask` without end. It yields the revision that answered each call, or what went wrong."""
    answers, done = [], threading.Event()

    def client():
        while not done.is_set():
            try:
                reply = ask()
                answers.append(reply.headers[header] if reply.ok else reply.status_code)
            except requests.RequestException as error:
                answers.append(repr(error))
            done.wait(0.1)

    threads = [threading.Thread(target=client) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        done.set()
        for thread in threads:
            thread.join()
