"""What an agent has not seen, and so does not vouch for. The aggregator and the agents go by the same rules.

Neither rule ends a record. Its answer is whole again as soon as the agent has looked.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

from ctxcert.answers import states
from ctxcert.answers.lifecycle import claim_of
from ctxcert.v1.agent_service_pb2 import BackendReport
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.cell_pb2 import UnreadServer

NOT_SEEN = "the agent has not seen its backend since it started. That ends once the backend answers, unchanged"


def never_read(reports: Iterable[BackendReport], models_by_address: Mapping[str, set[str]]) -> list[UnreadServer]:
    """Return the unread servers for which no cell stands. `models_by_address` has the models of the node's cells."""
    found = []
    for report in reports:
        known_models = models_by_address.get(report.name, set())
        for server in report.unread:
            is_known = server.model in known_models if server.model else bool(known_models)
            if not is_known:
                found.append(server)
    return found


def as_far_as_seen(
    answers: Iterable[Answer], unseen_cells: Container[str], unread: Sequence[UnreadServer]
) -> list[Answer]:
    """Return the answers without the claims of cells that were not seen, and with `unread` beside other claims."""
    served = []
    for answer in answers:
        if not claim_of(answer):
            served.append(answer)
        elif answer.cell_id in unseen_cells:
            served.append(states.stale(answer, NOT_SEEN))
        else:
            served.append(_beside(answer, unread))
    return served


def _beside(answer: Answer, unread: Sequence[UnreadServer]) -> Answer:
    if not unread:
        return answer
    marked = Answer(unread_servers=unread)
    marked.MergeFrom(answer)
    return marked


def why_in_doubt(answer: Answer, wanted: Mapping[str, str]) -> str | None:
    """Return a sentence if a question with these facts may be about an unread server, and not the answer's cell."""
    if "backend_settings" in wanted:  # the answer has these settings, so the question is about a server like its own
        return None
    for server in answer.unread_servers:
        if _may_be(server.backend, wanted.get("backend")) and _may_be(server.model, wanted.get("model_name")):
            subject = f"{server.model} at {server.address}" if server.model else f"the server at {server.address}"
            return (
                f"The agent has never been able to read {subject}, which may have the same weights. "
                "Let the agent read it, take it out of the agent's config, or ask with the fact backend_settings."
            )
    return None


def _may_be(known: str, asked: str | None) -> bool:
    return not known or not asked or known == asked
