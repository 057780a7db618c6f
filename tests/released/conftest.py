import os

import pytest

from tests.cluster.conftest import cluster, tiny_hub  # noqa: F401
from tests.released.release import NotInHistoryError, install_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    try:
        return install_release(tmp_path_factory.mktemp("release"))
    except NotInHistoryError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
