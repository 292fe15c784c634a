"""The `check` command, which knows of attacks as well as of sites."""

from typing import Annotated

import typer

from phalanx.commands import relay_cli  # noqa: F401  Importing it adds its command.
from phalanx.commands.app import DataFile, KeyFile, LinkOption, Listen, Overrides, RunFile, app


@app.command()
def check(
    run_file: RunFile,
    name: Annotated[str | None, typer.Option("--as", metavar="NAME", help="Check one site, and its links.")] = None,
    overrides: Overrides = None,
    key: KeyFile = None,
    data: DataFile = None,
    link: LinkOption = None,
    listen: Listen = None,
    wait: Annotated[
        int, typer.Option(metavar="SECONDS", min=0, help="How long to wait for other sites to start `check` or `run`.")
    ] = 60,
) -> None:
    """Check the run file, data and model by rehearsing a run in small. With --as, test every link too."""
    import asyncio
    import sys

    from phalanx import aggregation
    from phalanx.commands import check, dry_run, link_check
    from phalanx.daemon import node, site
    from phalanx.protocol.forecast import Link
    from phalanx.run import runfile
    from phalanx_cluster import attacks
    from phalanx_cluster.simulator import oracles

    uplink = link and Link.given(*link)
    if name is None:
        run = runfile.load(run_file, overrides or [])
        oracles.create(run, 0.0)
        attacks.find(run)
        if over := attacks.over_budget(run):
            print(f"Attackers weigh more than delta_max around {', '.join(over)}.")
        for line in check.tasks_agree(run):
            print(line)
        if uplink:
            print(check.time_needed(run, check.learner(run, run.honest[0]), uplink))
        return
    here = site.load(run_file, name, overrides or [], key, listen=listen, data=data)
    aggregation.create(here.run.aggregation.rule, 0.0)
    learner = check.learner(here.run, name, here.folder)
    hello = node.hello(here.run, here.identity, learner)
    print(*dry_run.rehearse(here.run, learner, name), *check.too_heavy(here.run), sep="\n")
    if uplink:
        print(check.time_needed(here.run, learner, uplink))
    sys.stdout.flush()
    raise typer.Exit(0 if asyncio.run(link_check.check_links(here, hello, wait)) else 1)
