"""The `loadbay` command. Each subcommand is a module, and none imports torch."""

import typer

from loadbay.cli import check, compare, explain, handler_path, init, pack, serve, status
from loadbay.cli.torchserve_flags import ServeCommand

app = typer.Typer(
    help="Many models in one worker, where a broken model fails alone.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(check.check)
app.command()(compare.compare)
app.command()(explain.explain)
app.command()(handler_path.handler)
app.command()(init.init)
app.command()(pack.pack)
app.command(cls=ServeCommand)(serve.serve)
app.command()(status.status)
