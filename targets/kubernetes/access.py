"""What the rest of Slipway asks of a cluster."""

from targets.kubernetes.doctor import diagnose
from targets.kubernetes.identity import cluster_identity
from targets.kubernetes.logs import logs
from targets.kubernetes.ownership import OwnedObject, owned_objects, sweep
from targets.kubernetes.reach import reach

__all__ = ["OwnedObject", "cluster_identity", "diagnose", "logs", "owned_objects", "reach", "sweep"]
