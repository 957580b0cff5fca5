"""The adversary service's process: a one-node Ray that holds the actor, and a port to reach it.

Colluders come in over HTTP and not through Ray Client, which costs each message seconds and can
hang for good when two of them connect at once.
"""

import hmac
import sys
import time
import traceback
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import ray

from fedthorn.attacks.collusion.actor import AdversaryActor
from fedthorn.attacks.collusion.rendezvous import Rendezvous, unpack_deposit
from fedthorn.deployment.layout import STATE, Address
from fedthorn.runs import checkpoint

OBJECT_STORE_BYTES = 2**29
ALWAYS = -1
POLL_SECONDS = 0.1


class DepositHandler(BaseHTTPRequestHandler):
    """Takes a colluder's deposit, and answers with the arrays and sample count to send."""

    def __init__(self, actor: AdversaryActor, token: bytes, *connection: Any) -> None:
        self.actor = actor
        self.token = token
        super().__init__(*connection)

    def do_POST(self) -> None:
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), self.token):
            self.send_error(HTTPStatus.FORBIDDEN)
            return
        try:
            answer = self._trade(self.rfile.read(int(self.headers["Content-Length"])))
        except Exception:
            traceback.print_exc()
            self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR)
            return
        self.send_response_only(HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(answer)

    def _trade(self, deposit: bytes) -> bytes:
        attack_round, updates = unpack_deposit(deposit)
        (member,) = updates.clients
        self.actor.call("deposit", attack_round, updates)
        while not (forged := self.actor.call("fetch", attack_round, member)):
            time.sleep(POLL_SECONDS)
        return checkpoint.to_bytes(forged)


def serve(listen: Address, token: Path) -> None:
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES)
    actor = AdversaryActor.start("adversary", Rendezvous, STATE.absolute(), restarts=ALWAYS)
    actor.call("__ray_ready__")
    ThreadingHTTPServer(listen, partial(DepositHandler, actor, token.read_bytes())).serve_forever()


if __name__ == "__main__":
    serve(Address.parse(sys.argv[1]), Path(sys.argv[2]))
