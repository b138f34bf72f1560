import pytest
from support.tables import make_table


@pytest.fixture
def table():
    return make_table()
