import os

import pytest

from tests.cluster.conftest import cluster, tiny_hub  # noqa: F401
from tests.released.release import COMMIT, SECOND_COMMIT, NotInHistoryError, install_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return _installed(tmp_path_factory, COMMIT)


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    return _installed(tmp_path_factory, SECOND_COMMIT)


def _installed(tmp_path_factory, commit):
    try:
        return install_release(tmp_path_factory.mktemp("release"), commit)
    except NotInHistoryError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
