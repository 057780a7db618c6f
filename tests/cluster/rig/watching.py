"""What the stand-in controllers share: each is told of every change to the kinds that it watches."""

import json
import queue
import threading
import time
import traceback
from contextlib import suppress

import requests

from tests.cluster.rig.client import Rejected, path_of


class Controller:
    watched = ()

    def __init__(self, client):
        self.client = client
        self.stopping = threading.Event()
        self._changes = queue.SimpleQueue()

    def changed(self, found, deleted):
        raise NotImplementedError

    def note(self, found):
        self._changes.put({"type": "MODIFIED", "object": found})

    def __enter__(self):
        for version, kind in self.watched:
            threading.Thread(target=self._watch, args=(path_of(version, kind),), daemon=True).start()
        threading.Thread(target=self._work, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._changes.put(None)

    def _watch(self, path):
        # Without a resourceVersion the API server first waits for its cache to reach etcd's newest revision. With
        # etcd 3.4 only another write of that kind gets it there, so a change between two watches would go unseen.
        options = {"stream": True, "watch": "true", "resourceVersion": "0"}
        while not self.stopping.is_set():
            with suppress(requests.RequestException, Rejected, ValueError):
                for line in self.client.call("GET", path, **options).iter_lines(chunk_size=None):
                    self._changes.put(json.loads(line))
            time.sleep(0.2)

    def _work(self):
        while (change := self._changes.get()) and not self.stopping.is_set():
            try:
                if change["type"] != "ERROR":
                    self.changed(change["object"], change["type"] == "DELETED")
            except Exception as error:
                status = getattr(error, "status", 0)
                if status == 429 or status >= 500 or isinstance(error, requests.RequestException):
                    time.sleep(0.2)
                    self._changes.put(change)
                # An object that has gone or changed meanwhile is no fault of the stand-in's.
                elif status not in (403, 404, 409) and not self.stopping.is_set():
                    traceback.print_exc()


def owned(parent, version, kind, name, labels=None, **fields):
    """An object that goes with `parent`."""
    metadata = parent["metadata"]
    reference = {key: parent[key] for key in ("apiVersion", "kind")} | {key: metadata[key] for key in ("name", "uid")}
    own = {
        "name": name,
        "namespace": metadata["namespace"],
        "labels": labels or metadata["labels"],
        "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
    }
    return {"apiVersion": version, "kind": kind, "metadata": own, **fields}
