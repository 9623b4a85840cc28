"""Steps that the tests of the scheduler and of the store share."""

from ctxcert.v1 import admin_service_pb2 as admin_pb


async def certified(aggregator, cells=None, **config):
    """Start a fleet whose one agent has measured all its cells, and return both."""
    fleet = await aggregator(**config)
    agent = await fleet.agent(cells=cells)
    await agent.finish()
    return fleet, agent


async def record_of(fleet, sequence):
    return (await fleet.admin.GetCertificate(admin_pb.GetCertificateRequest(sequence=sequence))).certificate


async def recertify(fleet, **request):
    return await fleet.admin.Recertify(admin_pb.RecertifyRequest(**request))
