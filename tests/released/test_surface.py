"""Everything that was released is still there, unchanged. Additions are fine."""

import json

import pytest

from tests.released import declared_surface, served_surface
from tests.released.recordings import RELEASES
from tests.support.tools import need

# What has gained something since its release, with what its description has gained.
WIDENED = {"ctxcert fit --device": ", repeats"}


def broken_promises(release, section, today):
    """Lists each name of a release's section that is gone today, or is described differently."""
    released = json.loads((release / "surface.json").read_text())[section]
    assert released
    problems = []
    for name, description in released.items():
        if name not in today:
            problems.append(f"{name} is gone")
        elif today[name] != description and today[name] != f"{description}{WIDENED.get(name, '')}":
            problems.append(f"{name} was <{description}> and is now <{today[name]}>")
    return problems


@pytest.fixture(scope="module", params=sorted(RELEASES.glob("[0-9]*")), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def served(release, new_folder, stand_in):
    return served_surface.describe(release, new_folder(), stand_in)


@pytest.mark.parametrize("section", declared_surface.SECTIONS)
def test_what_the_release_declared_is_unchanged(release, section):
    if section == "go":
        need("go")

    problems = broken_promises(release, section, declared_surface.SECTIONS[section]())

    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("section", ["json", "csv", "routes", "metrics"])
@pytest.mark.long
def test_what_the_release_printed_and_served_is_unchanged(release, section, served):
    problems = broken_promises(release, section, served[section])

    assert not problems, "\n".join(problems)
