"""Commands that administer a running broker."""

import typer

from .options import AsJson, Connection, with_groups
from .output import remark, say, say_json, warn_of

app = typer.Typer()


@app.command("reload")
@with_groups
def reload(as_json: AsJson = False, *, connection: Connection) -> None:
    """Have the broker read its rules, certificates and passwords again, now.

    What does not load leaves the last good version in force; then this prints why and exits 1.
    """
    with connection.administrator() as admin:
        parts = admin.ask("reload")["parts"]
    for part in parts:
        if as_json:
            say_json(part)
        elif part["loaded"]:
            say(f"reloaded {part['detail']}")
            warn_of(part["warnings"])
        else:
            remark(f"error: kept the last good {part['name']}: {part['detail']}")
    raise typer.Exit(not all(part["loaded"] for part in parts))
