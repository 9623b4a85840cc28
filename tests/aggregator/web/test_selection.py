"""The overview's filters and pages."""

import pytest

from tests.support.changing_fleet import FIRST, FOR_8K, FOR_32K, Node, add_four_users, for_four_users
from tests.support.dashboard import Dashboard


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("show=stale", "hostile stale"),
        ("show=expiring", "expiring"),
        ("show=downgraded", "downgraded"),
        ("show=outlier", "downgraded"),
        ("show=running", "running"),
        ("show=queued", "expired expiring hostile provisional stale"),
        ("show=flagged", "hostile silent"),
        ("node=EXPIR", "expired expiring"),
        ("node=h*s", "hopeless"),
        ("model=giant", "hopeless"),
        ("label=rack=a", "healthy"),
        ("label=note&model=&show=", "hostile"),
        ("profile=interactive", ""),
        ("min_context=16k", "expiring healthy hostile"),
        ("min_context=8192&min_users=1&sort=context", "downgraded expiring healthy hostile"),
        ("min_context=1&show=provisional", ""),
        ("min_context=16385", ""),
        ("min_context=&min_users=&sort=&node=expir", "expired expiring"),
        ("sort=-context&per_page=6", "expiring healthy hostile downgraded expired hopeless"),
        ("per_page=3&page=4", "stale"),
    ],
)
def test_filters(troubled, query, names):
    assert list(troubled.cells(f"?{query}")) == names.split()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Return a dashboard whose nodes all serve one user 32k. Four get 8k on gpu-1, and had 32k on gpu-10."""

    def fill(sql):
        add_four_users(sql)
        for name, model, slowness in (("gpu-1", "m", FOR_8K), ("gpu-10", "m", FOR_32K), ("gpu-11", "m2", FOR_32K)):
            node = Node(sql, name)
            node.is_certified({FIRST: node.record(FOR_32K, model=model)})
            number = node.earns(for_four_users(node.record(slowness, model=model)))
            if name == "gpu-10":
                node.revoke(number, "wrong", "alice")

    with Dashboard(tmp_path_factory.mktemp("shared"), fill) as dashboard:
        yield dashboard


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("node=GPU-1", "gpu-1:1 gpu-1:4"),
        ("node=gpu-1*&profile=agentic", "gpu-1:1 gpu-10:1 gpu-11:1"),
        ("model=m&min_context=32k", "gpu-1:1 gpu-10:1"),
        ("min_context=32k&min_users=2", "gpu-11:4"),
        ("min_users=4&sort=-context", "gpu-11:4 gpu-1:4 gpu-10:4"),
        ("min_users=5", ""),
    ],
)
def test_names_users_and_contexts(shared, query, found):
    cells = [cell for own in shared.cells(f"?{query}").values() for cell in own]

    assert [f"{cell['node']}:{cell['users']}" for cell in cells] == found.split()
