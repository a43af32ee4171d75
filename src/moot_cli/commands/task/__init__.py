"""`moot task` gathers the commands that work on tasks."""

import typer

from moot_cli.commands.task import basic, check, inbox, resume, retry

app = typer.Typer(help="Get, list, follow, cancel or repair tasks.", no_args_is_help=True)
app.command()(basic.get)
app.command("list")(basic.list_tasks)
app.command()(basic.cancel)
app.command()(basic.subscribe)
app.command()(inbox.inbox)
app.command()(inbox.answer)
app.command()(resume.resume)
app.command()(check.check)
app.command()(retry.retry)
