"""This machine as a host. `targets.host` describes each part."""

from targets.host import Host
from targets.local.host import channels, cleanup, doctor, endpoints, engines, updates

HOST = Host(updates, cleanup, endpoints, engines, channels, doctor)
