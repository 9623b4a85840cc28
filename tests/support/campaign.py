"""Two replicas under load: one is killed in mid-run, and then PostgreSQL crashes in mid-run. All are real processes."""

import json
import signal
import threading
import time
from collections import Counter

from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1.record_pb2 import Record
from tests.support.command import wait_until
from tests.support.fleet_processes import Fleet


class Hold:
    """Keeps one backend in the middle of a run while a fault strikes."""

    def __init__(self):
        self.turns_to_go = None
        self.reached = threading.Event()
        self.released = threading.Event()

    def __call__(self, turn):
        if self.turns_to_go is not None:
            self.turns_to_go -= 1
            if self.turns_to_go < 0:
                self.turns_to_go = None
                self.reached.set()
                self.released.wait(120)

    def arm(self):
        self.reached.clear()
        self.released.clear()
        self.turns_to_go = 2


def events(services, name):
    lines = (line for service in services for line in service.log.read_text().splitlines())
    return [event for event in map(json.loads, lines) if event["event"] == name]


def campaign(folder, database, scripted, agents, rounds, config='level = "quick"'):
    """Carry out the rounds of faults, check that nothing was lost or done twice, and return the counts."""
    hold = Hold()
    recoveries_s = []
    with Fleet(folder, database.new_database()) as fleet:
        fleet.start(config)
        replicas = [fleet.aggregator, fleet.add_replica(config)]
        addresses = [f"127.0.0.1:{fleet.port}", replicas[1].address]
        nodes = [fleet.agent("n0", scripted(on_turn=hold).url, interval_s=2)]  # it learns of the other replica itself
        for n in range(1, agents):
            order = addresses[::-1] if n % 2 else addresses
            top = f"aggregator = {json.dumps(order)}"
            nodes.append(fleet.agent(f"n{n}", scripted(decode_ms=5).url, top=top, interval_s=2))

        def settle(on):
            """Wait until every node has a valid record, and nothing is due."""
            valid = "SELECT count(*) FROM records WHERE latest = 1 AND status = 1"
            wait_until(lambda: fleet.rows(valid) == [(agents,)] and not fleet.rows("SELECT 1 FROM jobs"), 280)
            wait_until(lambda: all(n.connected for n in fleet.call("ListNodes", admin_pb.ListNodesRequest(), on).nodes))

        def in_mid_run(on):
            hold.arm()
            if nodes[0].process:
                fleet.call("Recertify", admin_pb.RecertifyRequest(), on)
            else:
                for node in nodes:
                    node.start()
            assert hold.reached.wait(200)

        for _ in range(rounds):
            in_mid_run(replicas[0])
            victim = replicas[addresses.index(events(nodes[:1], "connected")[-1]["address"])]
            [survivor] = [replica for replica in replicas if replica is not victim]
            connections = nodes[0].said('"connected"')
            killed = time.monotonic()
            victim.stop(signal.SIGKILL)
            hold.released.set()
            wait_until(lambda before=connections: nodes[0].said('"connected"') > before)
            recoveries_s.append(time.monotonic() - killed)
            settle(survivor)
            starts = victim.said("aggregator ready")
            victim.start()
            wait_until(lambda replica=victim, before=starts: replica.said("aggregator ready") > before)

            in_mid_run(survivor)
            refusals = nodes[0].said("no link")
            database.stop(signal.SIGQUIT)
            hold.released.set()
            wait_until(lambda before=refusals: nodes[0].said("no link") > before)
            database.start()
            settle(survivor)
        return _checked(fleet, nodes, replicas) | {"failover_s": max(recoveries_s)}


def _checked(fleet, nodes, replicas):
    """Check the database against what the agents and the replicas logged, and return the counts."""
    fleet.check_evidence()
    started = Counter(event["run"] for event in events(nodes, "run started"))
    assert max(started.values()) == 1, "a run was carried out twice"
    leased = Counter(event["run"] for event in events(replicas, "run leased"))
    assert max(leased.values()) == 1, "a run was assigned twice"
    taken = {f"{event['run']}/{n}" for event in events(nodes, "run ended") for n in range(event["samples"])}
    assert taken == fleet.stored(), "a sample was lost"
    assert not fleet.rows("SELECT id FROM runs WHERE void = 1 AND id IN (SELECT run_id FROM samples)")
    stored = {number: Record.FromString(data) for number, data in fleet.rows("SELECT sequence, record FROM records")}
    issued = [(event["sequence"], event["node"]) for event in events(replicas, "record issued")]
    assert len(issued) == len({number for number, _ in issued}), "a sequence number was used twice"
    assert all(stored[number].node == node for number, node in issued)
    assert len({tuple(record.provenance.run_ids) for record in stored.values()}) == len(stored), "judged twice"
    return {"runs": len(started), "taken": len(taken), "stored": len(fleet.stored()), "records": len(stored)}
