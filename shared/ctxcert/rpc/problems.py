"""The problems in a backend's report, which the agent and the aggregator have to read alike."""

from ctxcert.v1.agent_service_pb2 import BackendReport
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY, ERROR_KIND_TIMEOUT, ERROR_KIND_UNREACHABLE, Error

# A backend that is away for these reasons has not changed. After any other problem, its cells may have changed.
OUTAGES = (ERROR_KIND_UNREACHABLE, ERROR_KIND_BUSY, ERROR_KIND_TIMEOUT)


def model_problem(model: str, problem: Error) -> Error:
    """Return a problem marked as being about one model.

    The message opens with the model's name too: people read it, and aggregators up to 0.2.0 go by it.
    """
    return Error(kind=problem.kind, message=f"{model}: {problem.message}", model=model)


def problems_of(backend: BackendReport, model: str) -> list[Error]:
    """Return the problems that explain why the report has no cell of this model."""
    if not backend.cells:
        return list(backend.problems)
    return [problem for problem in backend.problems if problem.kind in OUTAGES or _is_about(problem, model)]


def _is_about(problem: Error, model: str) -> bool:
    if problem.model:
        return problem.model == model
    return problem.message.startswith(f"{model}: ")  # agents up to 0.2.0 name the model only here
