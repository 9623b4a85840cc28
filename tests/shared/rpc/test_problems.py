"""Which of a backend's problems explain a missing cell."""

import pytest

from ctxcert.rpc.problems import model_problem, problems_of
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, ERROR_KIND_UNREACHABLE, Error


@pytest.mark.parametrize(
    ("problem", "explains"),
    [
        (Error(kind=ERROR_KIND_SETUP, model="m", message="any words"), True),
        (Error(kind=ERROR_KIND_SETUP, model="m: big", message="m: big: a wrong key"), False),
        (Error(kind=ERROR_KIND_SETUP, message="m: a wrong key"), True),
        (Error(kind=ERROR_KIND_SETUP, message="m2: a wrong key"), False),
        (Error(kind=ERROR_KIND_UNREACHABLE), True),
    ],
    ids=["by the field", "the field wins", "from 0.2.0", "another model's, from 0.2.0", "an outage"],
)
def test_beside_other_cells_a_problem_has_to_be_about_the_model_or_an_outage(problem, explains):
    report = BackendReport(cells=[CellReport()], problems=[problem])

    assert bool(problems_of(report, "m")) == explains


def test_without_any_cell_every_problem_counts():
    problem = Error(kind=ERROR_KIND_SETUP, model="other")

    assert problems_of(BackendReport(problems=[problem]), "m") == [problem]


def test_the_message_still_opens_with_the_model_for_released_aggregators():
    problem = model_problem("m", Error(kind=ERROR_KIND_SETUP, message="a wrong key"))

    assert problem == Error(kind=ERROR_KIND_SETUP, model="m", message="m: a wrong key")
