"""One request's life, whichever front it came through. Only this module changes its state.

    RECEIVING -> WAITING -> SENT -> RELAYING -> ANSWERED
                    ^         |
                    +------ FAILED -> ANSWERED

A refusal leads to ANSWERED from anywhere. A request that is closed in another state was left by its client.
Whatever an attempt holds, in the scheduler and on its pod, is given back in `_release` and nowhere else.
"""

from enum import Enum, auto
from time import monotonic, perf_counter
from typing import Final

from router.engines.interface import Reply
from router.events import Event
from router.http.memory import Body, no_room
from router.pool.pod import Pod
from router.pool.visits import Fault, Visit
from router.refusals import Outcome, Refusal
from router.request.arrival import Arrival, request_id
from router.request.core import Core
from router.request.isolation import Isolation
from router.request.placement import Placement, expired, line_full
from router.request.routes import STEERING_HEADERS, Route
from router.request.stored import Origin
from router.tenants.roster import CREDENTIAL_HEADERS, STRANGER
from router.tenants.schema import rank
from scorer import events
from scorer.classes import ServiceClass
from scorer.engine import Engine
from scorer.events import Dropped, LineFull, NoEngine, Usage
from scorer.prompt.formats import Api
from scorer.tickets import Ticket

# What a request keeps for each block of its chain, and for each engine that it was priced on.
_BLOCK_BYTES, COST_BYTES = 16, 400
_BYTES_PER_TOKEN: Final = 4
_NO_USAGE: Final = Usage()
_UNREAD: Final = Arrival()


class State(Enum):
    RECEIVING = auto()
    WAITING = auto()
    """For the scheduler, or for a pod to be ready."""
    SENT = auto()
    """To a pod. The client has seen nothing of the reply, so it can still be retried."""
    FAILED = auto()
    RELAYING = auto()
    ANSWERED = auto()


class RequestArrived(Event, frozen=True):
    exchange: "Exchange"


class RequestEnded(Event, frozen=True):
    exchange: "Exchange"


class Exchange:
    def __init__(self, core: Core, held: Body) -> None:
        self.core, self.headers, self.held = core, held.headers, held
        self.id, self.arrived_at = request_id(held.headers), monotonic()
        self.state = State.RECEIVING
        self.arrival = _UNREAD
        self.placement: Placement
        self.caller = STRANGER
        self.withheld: tuple[bytes, ...] = STEERING_HEADERS
        """The client's headers that start so do not reach the pod."""
        self.body = b""
        """Kept for a retry, until the reply begins."""
        self.tickets: list[Ticket] = []
        """One for each attempt. The next five fields are the latest attempt's."""
        self.pod: Pod | None = None
        self.status = 0
        self.reply: Reply | None = None
        self.usage = _NO_USAGE
        self.fault: Fault | None = None
        self.decision_seconds = 0.0
        """The time to parse, hash and place it."""
        self.trace_headers: dict[str, str] = {}
        self._outcome = Outcome.CLIENT_LEFT
        self._visit: Visit | None = None
        self._charged_tokens: int | None = None
        self._cors_headers: dict[str, str] = {}
        core.open_requests += 1
        core.events.publish(RequestArrived(self))

    @property
    def outcome(self) -> Outcome:
        return self._outcome if self.state is State.ANSWERED else Outcome.CLIENT_LEFT

    @property
    def service_class(self) -> ServiceClass:
        return self.caller.service_class

    @property
    def tenant_label(self) -> str:
        """A configured tenant's name or a fixed word, never a client's text."""
        return self.caller.account.name

    @property
    def waited_seconds(self) -> float:
        """In the router, before its first attempt. It must have had one."""
        first = self.tickets[0]
        return self.placement.waited_seconds + min(first.placed_at, monotonic()) - first.submitted_at

    async def learn_cors(self) -> None:
        """A browser can read the router's own replies only if they carry the headers that a pod's would."""
        self._cors_headers = await self.core.on_behalf.cors_headers(self.headers)

    def identify(self, method: str) -> None:
        """Refuses a client that lacks the key it needs."""
        if method == "OPTIONS":
            # A browser's preflight has no key, and pods ask for none.
            self.withheld += CREDENTIAL_HEADERS if self.core.directory.roster.by_key else ()
            return
        self.caller = self.core.directory.identify(self.headers, self.held.via_gateway)
        if self.caller.account.keyed:
            self.withheld += CREDENTIAL_HEADERS

    async def read(self, route: Route | None, path: str, body: bytes) -> None:
        core, held, salt = self.core, self.held, self.caller.account.cache_salt
        roster = core.directory.roster
        isolation = Isolation(roster, salt) if salt or roster.salts or roster.by_key else None
        arrival, self.body = await core.reader.read(route, path, self.headers, body, isolation)
        self.arrival, self.id, self.decision_seconds = (
            arrival,
            arrival.own_id or self.id,
            arrival.reading_seconds,
        )
        self.placement = Placement(core, arrival, self.caller, held)
        if self.body is not body:
            self.withheld += (b"content-encoding", b"content-length")
        blocks = len(arrival.prompt.chain.hashes) if arrival.prompt.chain else 0
        kept = len(self.body) - len(body) + _BLOCK_BYTES * blocks + COST_BYTES * len(core.pool.owners)
        if not held.resize(held.size + kept):
            raise no_room()
        held.length = len(self.body)
        if body and roster.tenants:
            self._charge()
        if isolation:
            await self.placement.check_owner()

    async def list_models(self, route: Route) -> tuple[int, bytes]:
        self.state, self.placement = State.WAITING, Placement(self.core, self.arrival, self.caller, self.held)
        while not self.core.pool.ready:
            await self.placement.wait_for_change()
        on_behalf = self.core.on_behalf
        status, body = await on_behalf.list_models(
            on_behalf.headers_of(self.caller, self.headers), route.model
        )
        self.end(Outcome.OK if status == 200 else Outcome.REJECTED)
        return status, body

    async def place(self) -> Pod:
        """Choose an engine, which may mean waiting for one."""
        core, self.state = self.core, State.WAITING
        while True:
            preferred = await core.pool.screen(self.arrival.digest)
            began, ticket = perf_counter(), self._ticket(self.placement.engines(preferred))
            try:
                placed = core.dispatcher.submit(ticket)
            except LineFull:
                raise line_full() from None
            except NoEngine:
                await self.placement.wait_for_a_pod()
                continue
            self.tickets.append(ticket)
            self.decision_seconds += perf_counter() - began
            if not placed:
                await core.dispatcher.wait(ticket, self.held)
            if ticket.dropped:
                raise line_full() if ticket.dropped is Dropped.DISPLACED else expired(self.service_class)
            # Its engine may have gone while it waited.
            if ticket.engine and (pod := core.pool.owners.get(ticket.engine)):
                return self._send_to(pod)
            self._release(events.Outcome.REFUSED)

    def move(self, engine: Engine) -> None:
        """A gateway has sent the request to another engine than the one chosen."""
        self._release(events.Outcome.REFUSED)
        self.tickets.append(self._ticket(None))
        self.core.dispatcher.adopt(self.tickets[-1], engine)
        self._send_to(self.core.pool.owners[engine])

    def pod_headers(self) -> dict[str, str]:
        """What to add to the request on its way to the pod. The id header would override the body's id."""
        assert self.pod is not None
        headers = self.trace_headers | ({"X-Request-Id": self.id} if self.arrival.own_id is None else {})
        if self.caller.account.keyed:
            headers |= self.core.on_behalf.credentials
        if self.core.config.config_file:
            headers |= self.pod.kind.priority_headers(rank(self.service_class))
        position = self.pod.position_of(self.tickets[-1].engine)
        return headers if position is None else headers | self.pod.kind.rank_headers(position)

    def client_headers(self, own_reply: bool = False) -> dict[str, str]:
        """What to add to the reply. A predicted hit shows what others have sent, so it is not told."""
        headers = {"X-Request-Id": self.id}
        if self.core.config.debug_headers and self.tickets and (engine := self.tickets[-1].engine):
            headers["X-Prefix-Router-Pod"] = engine.name
            headers["X-Prefix-Router-Predicted-Tokens"] = str(self.tickets[-1].predicted_tokens)
        return headers | self._cors_headers if own_reply else headers

    def take_head(self, status: int, content_type: str) -> None:
        self.status = status
        if status < 300 and self.pod:
            streamed = content_type.startswith("text/event-stream")
            self.reply = self.pod.kind.watch_reply(self.arrival.route.api, streamed)

    def feed(self, chunk: bytes) -> None:
        reply = self.reply
        if reply is None:
            return
        if reply.started:
            reply.feed(chunk)
            return
        ticket = self.tickets[-1]
        if reply.feed(chunk):
            self.core.dispatcher.first_token(ticket)
        self.status = reply.error_status or self.status
        if reply.id and ticket.engine:
            self.core.stored_responses.made(reply.id, Origin(ticket.engine.name, self.caller.owner))

    def commit(self) -> None:
        """There will be no retry, so the body can go."""
        self.state, self.body = State.RELAYING, b""
        self.held.forget()

    def complete(self) -> None:
        """The pod's whole reply has been seen."""
        status, reply, fault = self.status, self.reply, None
        if status in (429, 503):
            fault = Fault.BUSY
        elif status >= 500 or (status < 300 and reply and reply.ended_in_error):
            fault = Fault.ERROR
        outcome = Outcome.REJECTED if 300 <= status < 500 else Outcome.POD_ERROR if fault else Outcome.OK
        self._end_attempt(outcome, fault)

    def fail(self, fault: Fault) -> None:
        """The attempt ended without a whole reply."""
        hung = fault is Fault.SILENT and self.pod is not None and not self.pod.out
        outcome = Outcome.TIMEOUT if hung else Outcome.POD_ERROR
        self._end_attempt(Outcome.CLIENT_LEFT if fault is Fault.UNSEEN else outcome, fault)

    def end(self, outcome: Outcome | None = None) -> None:
        """The front has answered by itself or, with no outcome, with the last attempt's failure."""
        outcome = outcome or self._outcome
        self._release(self._left_in_cache(outcome))
        self.state, self._outcome = State.ANSWERED, outcome

    def refuse(self, refusal: Refusal) -> dict[str, str]:
        """Gives the headers of the reply."""
        self.end(refusal.outcome)
        return refusal.headers | self.client_headers(own_reply=True)

    def close(self) -> None:
        """This must follow however the request ends."""
        # SDKs hang up on a stream's last event, without waiting for the end of the body.
        if self.state is State.RELAYING and self.reply and self.reply.ended:
            self.complete()
        self._release(self._left_in_cache(Outcome.CLIENT_LEFT))
        if self._charged_tokens is not None:
            self._settle(self._charged_tokens)
        self.body = b""
        self.held.release()
        self.core.open_requests -= 1
        self.core.events.publish(RequestEnded(self))

    def _charge(self) -> None:
        """The prompt counts against the tenant's limits at once, by its size."""
        arrival, chain = self.arrival, self.arrival.prompt.chain
        size = chain.size if chain else arrival.body_bytes if arrival.route.metered else 0
        tokens = size // _BYTES_PER_TOKEN
        if self.core.directory.limits.admit(self.tenant_label, tokens):
            self._charged_tokens = tokens

    def _settle(self, charged: int) -> None:
        """The reply's own count replaces the estimate. What no pod ran costs no tokens."""
        ran = self.reply or (self.pod and not self.status and self.outcome is Outcome.CLIENT_LEFT)
        used = (self.usage.prompt_tokens or charged) + (self.usage.output_tokens or 0) if ran else 0
        if used != charged:
            self.core.directory.limits.charge(self.tenant_label, 0, used - charged)

    def _send_to(self, pod: Pod) -> Pod:
        self.state, self.pod, self.status, self.reply = State.SENT, pod, 0, None
        self._visit = self.core.pool.begin_visit(pod, self.arrival.digest, self.id)
        return pod

    def _end_attempt(self, outcome: Outcome, fault: Fault | None) -> None:
        self.fault, final = fault, self.state is State.RELAYING or outcome is Outcome.OK
        left = self._left_in_cache(outcome) if final else events.Outcome.REFUSED
        self._release(left, outcome is Outcome.OK, fault)
        self.state, self._outcome = State.ANSWERED if final else State.FAILED, outcome

    def _left_in_cache(self, outcome: Outcome) -> events.Outcome:
        if self.status >= 300 or self.arrival.route.api is Api.OTHER or outcome is Outcome.NO_POD:
            return events.Outcome.REFUSED
        return events.Outcome.DONE if outcome is Outcome.OK else events.Outcome.ABORTED

    def _release(self, left: events.Outcome, served: bool = False, fault: Fault | None = None) -> None:
        if visit := self._visit:
            self._visit = None
            # Any pod can give its version or answer a preflight, so those prove nothing.
            self.core.pool.end_visit(visit, served and self.arrival.body_bytes > 0, fault)
        if self.tickets and not self.tickets[-1].finished:
            if self.reply and self.arrival.route.api is not Api.OTHER:
                self.usage = self.reply.usage()
            self.core.dispatcher.finish(self.tickets[-1], left, self.usage)

    def _ticket(self, only: list[Engine] | None) -> Ticket:
        tried = [engine for pod in self.placement.tried for engine in pod.engines.values()]
        if self.tickets:
            return Ticket(self.placement.request, only, tried, self.tickets[0].submitted_at)
        return Ticket(self.placement.request, only, tried)
