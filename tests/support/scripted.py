"""A backend with known behaviour: a tokenizer, a prefix cache, a model that can read, and faults on request.

It speaks the dialect of each HTTP backend, on loopback. `dialects` has the routes by which they differ.
"""

import contextlib
import json
import re
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import dialects
from tests.support.explanations import explanation, thought


@dataclass
class Turn:
    messages: list
    cap: int
    number: int  # among the server's chat requests
    prompt: list = field(default_factory=list)
    reused: int = 0
    received_at: float = 0  # by time.monotonic, once the request had been read
    first_output_at: float = 0

    @property
    def is_timed(self):
        return "Explain every" in self.messages[-1]["content"]


@dataclass
class Script:
    dialect: str = "llama-server"
    models: tuple = ("scripted",)
    window: int = 4096
    slots: int = 1
    weights_bytes: int = 100_000_000
    accelerator_share: float = 0
    build: str = "b1"
    letters_per_token: int = 4
    template_tokens: int = 4
    cache: str = "last"  # off, last, every (prefix ever seen), no_history, or stale (keyed on the first line)
    usage: str = "full"  # full, no_details, new_tokens_only or none
    prefill_ms_per_token: float = 0
    after_role_ms: float = 0  # between the opening frame, which has no text, and the first token
    decode_ms: float = 1
    stop_after: int | None = None
    thinks_for: int = 0  # tokens
    reads: Callable = lambda system, depth, steps: True
    cuts_to: int | None = None  # a longer prompt loses its start, without an error
    busy: bool = False
    expires_in_year: int = 2319  # that of a model that Ollama keeps loaded for ever
    api_key: str | None = None
    model_path: str = "/nonexistent/scripted.gguf"
    names_model: Callable = lambda turn: None  # the name in the chunks, where it is not the first of `models`
    # Called for each chat request. Gives None, seconds to wait, or one of the faults in Handler.fault.
    on_turn: Callable = lambda turn: None
    more_routes: dict = field(default_factory=dict)  # functions by path, which replace the dialect's own


def shared_length(one, other):
    """Return how many tokens two prompts share at their start. It skips whole blocks first, since prompts are long."""
    block = 256
    start = 0
    while start + block <= len(one) and one[start : start + block] == other[start : start + block]:
        start += block
    shorter = min(len(one), len(other))
    return next((at for at in range(start, shorter) if one[at] != other[at]), shorter)


class Scripted(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, **script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = Script(**script)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.turns = []
        self.paths = []  # of every request
        self.cached = []
        self.first_seen = {}
        self.loaded = False
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def die(self):
        if not self.closing.is_set():
            self.closing.set()
            self.shutdown()
            self.socket.close()

    def shutdown_request(self, request):
        """Wait for the client to close, and then reset the connection, so that no socket lingers in TIME_WAIT.

        The agent reads the host's whole table of sockets to find a backend's process. With thousands left over from
        earlier tests, that took more time than everything else in a test.
        """
        with contextlib.suppress(OSError):
            request.settimeout(1)  # a client that reads up to the end of the connection gets an ordinary close
            if request.recv(1) == b"":
                request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        request.close()

    def handle_error(self, request, client_address):
        pass  # clients hang up on late turns

    def tokenize(self, text):
        return re.findall(rf"[A-Za-z]{{1,{self.script.letters_per_token}}}|\s+|.", text, re.S)

    def render(self, messages):
        return "§" * self.script.template_tokens + "".join(f"<{m['role'][0]}>{m['content']}<>" for m in messages)

    def reuse(self, turn):
        """Return how many tokens of the prompt come from the cache."""
        cache = self.script.cache
        if cache == "off" or (cache == "no_history" and len(turn.messages) > 2 and turn.prompt not in self.cached):
            return 0
        longest = max((shared_length(old, turn.prompt) for old in self.cached), default=0)
        return min(longest, len(turn.prompt) - 1)

    def answer(self, turn, system):
        """Return the tokens that the model would write: a probe's value, an explanation for a timed turn, or OK."""
        asked = re.search(r"value of (\w+)\?", turn.messages[-1]["content"])
        if not asked:
            if not turn.is_timed:
                return ["OK"]
            tokens = self.script.stop_after or turn.cap + 1
            return self.tokenize(explanation(turn.messages[-1]["content"], tokens))[:tokens]
        if self.script.cache == "stale":
            system = self.first_seen.setdefault((system[:20], len(system)), system)
        name = asked[1]
        steps = 0
        while found := re.search(rf"^{name} = (\w+)$", system, re.M):
            name = found[1]
            steps += 1
            if name.isdigit():
                return list(name) if self.script.reads(system, found.start() / len(system), steps) else ["dunno"]
        return ["dunno"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.route(None)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.received_at = time.monotonic()
        self.route(json.loads(body))

    def route(self, body):
        script = self.server.script
        given = self.headers.get("Authorization")
        if script.api_key and given != f"Bearer {script.api_key}":
            return self.reply({"error": {"message": f"bad key in {given}"}}, 401)
        if script.dialect == "html":
            return self.reply("<!DOCTYPE html><html><body>Welcome</body></html>")
        self.server.paths.append(self.path)
        if script.dialect == "ovms":  # it has OpenAI's routes under /v3, and none under /v1
            self.path = {"/v3": "/v1", "/v1": "/absent"}.get(self.path[:3], self.path[:3]) + self.path[3:]
        if self.path == "/v1/chat/completions" or (self.path == "/api/chat" and script.dialect == "ollama"):
            return self.chat(body)
        answer = self.routes(body).get(self.path)
        if not answer:
            return self.reply({"error": {"message": "not found"}}, 404)
        return self.reply(answer())

    def routes(self, body):
        return dialects.routes(self.server, body)

    def reply(self, body, status=200):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def chat(self, body):
        server = self.server
        script = server.script
        native = self.path == "/api/chat"
        if native and not body.get("messages"):
            server.loaded = body.get("keep_alive") != 0
            return self.reply({"done": True, "done_reason": "load" if server.loaded else "unload"})
        server.loaded = True
        cap = body["options"]["num_predict"] if native else body["max_tokens"]
        turn = Turn(body["messages"], cap, len(server.turns), received_at=self.received_at)
        server.turns.append(turn)
        turn.prompt = server.tokenize(server.render(turn.messages))
        system = turn.messages[0]["content"]
        if script.cuts_to and len(turn.prompt) > script.cuts_to:
            turn.prompt = turn.prompt[-script.cuts_to :]
            system = "".join(turn.prompt)
        if len(turn.prompt) > script.window:
            error = {"type": "exceed_context_size_error", "message": "the request exceeds the context size"}
            return self.reply({"error": error | {"n_prompt_tokens": len(turn.prompt)}}, 400)
        turn.reused = server.reuse(turn)
        fault = script.on_turn(turn)
        if fault in self.REFUSALS:
            return self.reply(*self.REFUSALS[fault])
        wait_s = (len(turn.prompt) - turn.reused) * script.prefill_ms_per_token / 1000
        if fault == "hang":
            wait_s += 60
        elif isinstance(fault, int | float):
            wait_s += fault
        server.closing.wait(wait_s)
        wanted = [("thinking", t) for t in thought(script.thinks_for)]
        wanted += [("content", t) for t in server.answer(turn, system)]
        pieces = wanted[: min(cap, script.window - len(turn.prompt))]
        said = server.tokenize("<a>" + "".join(text for kind, text in pieces if kind == "content"))
        kept = server.cached if script.cache == "every" else []
        server.cached = [*kept, turn.prompt + said]
        reason = "length" if len(pieces) < len(wanted) else "stop"
        return self.stream(turn, pieces, reason, fault, native)

    REFUSALS = {  # noqa: RUF012
        "html": ("<html><body>Sign in</body></html>", 200),
        "overflow": ({"error": {"message": "this exceeds the maximum context length"}}, 400),
        "out_of_memory": ({"error": {"message": "CUDA error: out of memory"}}, 500),
        "too_big": ({"error": {"message": "request rejected by the scheduler"}}, 400),
        "busy": ({"error": {"message": "no slot is free"}}, 503),
    }

    def stream(self, turn, pieces, reason, fault, native):
        script = self.server.script
        self.send_response(200)
        self.send_header("Content-Type", "application/x-ndjson" if native else "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

        model = {"model": script.names_model(turn) or script.models[0]}

        def send(event):
            kind = {"object": "chat.completion.chunk"} if "choices" in event else {}
            text = event if isinstance(event, str) else json.dumps(kind | model | event)
            data = (f"{text}\n" if native else f"data: {text}\n\n").encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

        if not native:
            send({"choices": [{"delta": {"role": "assistant", "content": None}}], "usage": None})
        time.sleep(script.after_role_ms / 1000)
        for index, (kind, text) in enumerate(pieces):
            if index == 3 and fault in ("error", "close", "die"):
                return self.fault(fault, send)
            delta = {"reasoning_content" if kind == "thinking" else kind: text}
            turn.first_output_at = turn.first_output_at or time.monotonic()
            if native:
                send({"message": {kind: text}, "done": False})
            else:
                send({"choices": [{"delta": delta}], "usage": None})
            time.sleep(script.decode_ms / 1000)
        if native:
            counts = {"prompt_eval_count": len(turn.prompt), "eval_count": len(pieces)}
            send({"message": {"content": ""}, "done": True, "done_reason": reason} | counts)
        else:
            send({"choices": [{"delta": {}, "finish_reason": reason}]})
            details = {"cached_tokens": turn.reused} if script.usage == "full" else None
            usage = {"prompt_tokens": len(turn.prompt), "completion_tokens": len(pieces)}
            if script.usage == "new_tokens_only":
                details = {"cached_tokens": turn.reused}
                usage["prompt_tokens"] -= turn.reused
            if script.usage != "none":
                send({"choices": [], "usage": usage | {"prompt_tokens_details": details}})
            send("[DONE]")
        return self.wfile.write(b"0\r\n\r\n")

    def fault(self, fault, send):
        if fault == "error":
            send({"error": {"message": "the allocator is poisoned"}})
            send("[DONE]")
            self.wfile.write(b"0\r\n\r\n")
            return
        if fault == "die":
            self.server.die()
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
