"""The records in which each replica of an engine reports its use. They are a stored format."""

import re
import time

from pydantic import BaseModel

USAGE_FORMAT = 1
# An engine's server finds its `UsageSettings` here, and its downloader the URI to which it copies the records.
USAGE_VARIABLE, USAGE_URI_VARIABLE = "SLIPWAY_USAGE", "SLIPWAY_USAGE_URI"
# The two containers of a pod share the records in this subfolder of the models' volume.
POD_USAGE_FOLDER = "usage"
# A record is named by its day in UTC, and by a random name of the replica.
RECORD_NAME = re.compile(r"\d{4}-\d\d-\d\d\.[0-9a-f]{16}\.json")


class UsageSettings(BaseModel):
    folder: str
    # One replica's hardware. On one machine it has no class, and counts as one GPU.
    serving_class: str = ""
    gpus: int = 1


class HourlyUse(BaseModel):
    """What one submission had of one replica in one hour."""

    # The Unix time at which the hour began.
    hour: int
    # A spare has no engine. The time in which no submission held the replica has no submission.
    engine: str = ""
    submission_id: str = ""
    # Slipway's own requests are in none of these three.
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # Its part of the replica's time.
    seconds: float = 0
    # These have a bit for each minute of the hour: in which it was deployed, and in which it had a real request.
    deployed_minutes: int = 0
    busy_minutes: int = 0


class UsageRecord(BaseModel):
    format: int = USAGE_FORMAT
    serving_class: str
    gpus: int
    hours: list[HourlyUse]


def day_of(seconds: float) -> str:
    return time.strftime("%F", time.gmtime(seconds))
