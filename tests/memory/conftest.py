import pytest
from command import warm_worker

from torchdoctor.supervisor.pool import Pool
from torchdoctor.supervisor.tracing import Workers


@pytest.fixture(scope="module")
def workers():
    with warm_worker():
        pool = Pool()
    with pool:
        yield Workers(pool, lambda _: None)
