"""Those who attend a job, as `ctxcert certify` does."""

import asyncio

from ctxcert.errors import ExpectedError
from ctxcert.v1.control_service_pb2 import Progress

# A job's progress, or why there will be no more.
Events = asyncio.Queue[Progress | ExpectedError]


class Watchers(dict[str, Events]):
    """The events that each watcher has yet to read, by job id."""

    def tell(self, job_id: str, event: Progress | ExpectedError) -> None:
        """Pass an event to the job's watcher, if it has one."""
        if job_id in self:
            self[job_id].put_nowait(event)

    def tell_all(self, error: ExpectedError) -> None:
        for events in self.values():
            events.put_nowait(error)
