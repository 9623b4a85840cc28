"""What an agent says when its state directory does not prove who it is."""

import pytest

from ctxcert.errors import ConfigError
from ctxcert_agent.uplink.credentials import Credentials


@pytest.mark.parametrize(
    ("files", "problem"), [([], "no identity"), (["identity.pem", "address", "ca.pem"], "damaged")]
)
def test_the_problem_and_the_fix_can_be_read_separately(tmp_path, files, problem):
    for name in files:
        (tmp_path / name).write_text("nonsense")

    with pytest.raises(ConfigError) as caught:
        Credentials(tmp_path)

    assert caught.value.problem.endswith(problem)
    assert caught.value.fix == "run `ctxcert agent join` with a token from `ctxcert token create`"
    assert str(caught.value) == f"{caught.value.problem}; {caught.value.fix}"
