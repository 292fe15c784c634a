"""`phalanx relay`: a listed machine that carries links and does not train."""

from typing import Annotated

import typer

from phalanx.commands.app import KeyFile, Listen, Overrides, RunFile, app


@app.command()
def relay(
    run_file: RunFile,
    name: Annotated[str, typer.Option("--as", metavar="NAME", help="Which of the run's relays this is.")],
    overrides: Overrides = None,
    key: KeyFile = None,
    listen: Listen = None,
) -> None:
    """Carry links between sites that only dial, until stopped. It cannot read them, and needs no data."""
    import asyncio
    import signal

    import uvloop

    from phalanx.daemon import site
    from phalanx.transport.endpoint import Endpoint

    here = site.load_relay(run_file, name, overrides or [], key, listen)

    async def serve() -> None:
        endpoint, stopped = Endpoint(here.run, here.identity), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        await endpoint.open(here.listen, [])
        print(f"Relaying for {len(here.run.peers)} members on {here.listen}.", flush=True)
        await stopped.wait()
        await endpoint.close()
        print(f"Stopped, after carrying {endpoint.relay.carried / 1e6:.1f} MB.")

    uvloop.run(serve())
