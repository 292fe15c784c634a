"""The links of a site that only dials to others that only dial, and moving them from one relay to the next."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import grpc

from phalanx.errors import Violation
from phalanx.transport import channels
from phalanx.transport.channels import Unreachable
from phalanx.transport.circuits import OPENING_SECONDS, Circuit
from phalanx.transport.endpoint import Endpoint
from phalanx.transport.identity import Identity
from phalanx.transport.resumable import Resumable
from phalanx.transport.streams import Context, Stream, begin, parse, until_one_ends
from phalanx.v1 import relay_pb2 as pb

log = logging.getLogger("phalanx")

SERVICE = "phalanx.v1.Relayed"
LAG_SECONDS = 10.0
"""A relay that holds a message back for this long is left too. It doubles each time, since the link may be slow."""
RETRY_SECONDS = 0.2


class _Served(NamedTuple):
    stream: Resumable
    task: asyncio.Task[None]


class RelayedLinks:
    """`serve` is given each new stream that a member opens, and `excuse` a member whose relay may be failing."""

    def __init__(
        self,
        endpoint: Endpoint,
        identity: Identity,
        serve: Callable[[str, Stream], Awaitable[None]],
        excuse: Callable[[str], None],
    ) -> None:
        self.via: dict[str, str] = {}
        """The relay in use, for each link that this site dialled."""
        self._endpoint, self._identity, self._serve, self._excuse = endpoint, identity, serve, excuse
        self._served: dict[str, dict[int, _Served]] = {name: {} for name in identity.certificates}

    def service(self) -> grpc.GenericRpcHandler:
        carry: Any = grpc.stream_stream_rpc_method_handler(self._carry)
        return grpc.method_handlers_generic_handler(SERVICE, {"Carry": carry})

    async def close(self) -> None:
        tasks = [each.task for links in self._served.values() for each in links.values()]
        if tasks:
            await asyncio.wait(tasks, timeout=1.0)
        for task in tasks:
            task.cancel()

    # Dialling

    @contextlib.asynccontextmanager
    async def dial(self, member: str) -> AsyncIterator[Stream]:
        """Raises Unreachable."""
        circuit = await self._endpoint.call(member)
        stream = Resumable(partial(self._excuse, member))
        keeper = asyncio.create_task(self._keep(member, stream, circuit))
        keeper.add_done_callback(lambda _: circuit.close())  # It may be cancelled before it begins.
        try:
            yield stream
        except (TimeoutError, Violation) as error:
            raise Unreachable(f"through {circuit.via}: {channels.diagnose(error)[0]}") from None
        finally:
            try:
                await stream.close()
            finally:
                keeper.cancel()
                self.via.pop(member, None)

    async def _keep(self, member: str, stream: Resumable, first: Circuit) -> None:
        opening, lag = pb.Record(link=secrets.randbits(64)), LAG_SECONDS
        circuit: Circuit | None = first
        while circuit:
            self.via[member] = via = circuit.via
            log.info("the link to %s %s through %s", member, "now goes" if opening.resumes else "goes", via)
            carrying = asyncio.create_task(self._use(circuit, opening.SerializeToString(), stream))
            try:
                successor = await self._successor(member, via, stream, carrying, lag)
            finally:
                carrying.cancel()
                circuit.close()
            lag *= 2 if stream.lag >= lag else 1
            circuit, opening.resumes = successor, True

    async def _use(self, circuit: Circuit, opening: bytes, stream: Resumable) -> None:
        call: Any = circuit.opened.result().stream_stream(f"/{SERVICE}/Carry")()
        await begin(call, opening)
        await stream.carry(call)

    async def _successor(
        self, member: str, via: str, stream: Resumable, carrying: asyncio.Task[None], lag: float
    ) -> Circuit | None:
        """The circuit to move to, once the present one fails. That is kept until then, in case it recovers."""
        found: list[Circuit] = []

        def failing() -> bool:
            return carrying.done() or stream.silent or stream.lag >= lag

        async def look() -> None:
            while not found:
                # A new circuit through the same relay cures a connection that broke or hangs, but not a slow one.
                among = [each for each in self._endpoint.relays if each != via or stream.silent]
                with contextlib.suppress(Unreachable):
                    found.append(await self._endpoint.call(member, among))
                    return
                await asyncio.sleep(RETRY_SECONDS)

        await asyncio.sleep(RETRY_SECONDS)
        try:
            while not found and not stream.ended:
                await stream.until(failing)
                if not stream.ended:
                    self._endpoint.blame(member, via)
                    await until_one_ends(look(), stream.until(lambda: not failing()))
            return found.pop() if found and not stream.ended else None
        finally:
            for unused in found:
                unused.close()

    # Being dialled

    async def _carry(self, _: object, context: Context) -> None:
        member = await channels.caller(context, self._identity)
        links = self._served[member]
        try:
            async with asyncio.timeout(OPENING_SECONDS):
                opening = parse(pb.Record, await context.read())
        except (TimeoutError, Violation):
            return
        if not opening.resumes:
            # The member has given up on any link that is silent, or has restarted. It must not count as still there.
            for each in [each for each in links.values() if each.stream.silent]:
                each.stream.end()
                await asyncio.wait([each.task])
            # A second link is heard out, so that a second process under one name can be told so.
            if len(links) < 2 and opening.link not in links and member != self._identity.name:
                stream = Resumable(partial(self._excuse, member))
                links[opening.link] = _Served(stream, asyncio.create_task(self._run(member, opening.link, stream)))
        if opening.link in links:
            await links[opening.link].stream.carry(context)
        else:
            await context.write(pb.Record(end=True).SerializeToString())

    async def _run(self, member: str, link: int, stream: Resumable) -> None:
        try:
            await self._serve(member, stream)
            await stream.close()
        finally:
            stream.end()
            del self._served[member][link]
