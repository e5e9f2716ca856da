"""The topics command."""

from enum import StrEnum
from typing import Annotated

import typer

from ..errors import ConfigError
from ..logs import quoted
from .options import AsJson, Connection, with_groups
from .output import remark, say, say_json, say_table

app = typer.Typer()


class Action(StrEnum):
    LIST = "list"
    CREATE = "create"
    DELETE = "delete"


@app.command("topics")
@with_groups
def topics(
    action: Annotated[Action, typer.Argument(metavar="list|create|delete", show_default=False)] = Action.LIST,
    names: Annotated[list[str] | None, typer.Argument(metavar="TOPIC", help="For a list, a filter.")] = None,
    as_json: AsJson = False,
    *,
    connection: Connection,
) -> None:
    """List the topics that are declared or that the constraints name; or create or delete some.

    Deleting one also removes its retained message and the subscriptions to exactly it. Their backlogs stay.

    \b
      securebroker topics create chat/lobby chat/help
      securebroker topics list 'chat/#'
    """
    from ..client.arguments import check_filter, check_topic

    if action is not Action.LIST and not names:
        raise ConfigError(f"name the topics to {action}")
    for name in names or ():
        check_filter(name) if action is Action.LIST else check_topic(name)
    with connection.administrator() as admin:
        if action is Action.LIST:
            rows = [row for each in names or ["#"] for row in admin.rows("topics/list", "topics", filter=each)]
            _list(rows, as_json)
            return
        for name in names or ():
            has_changed = admin.ask(f"topics/{action}", topic=name)[f"{action}d"]
            if as_json:
                say_json({"topic": name, f"{action}d": has_changed})
            elif has_changed:
                say(f"{action}d {quoted(name)}")
            else:
                say(f"{quoted(name)} is declared already" if action is Action.CREATE else f"there is no {quoted(name)}")
            if action is Action.DELETE and admin.ask("topics/list", filter=name)["topics"]:
                remark(f"the constraints name {quoted(name)}, so it stays listed until its block is removed")


def _list(rows: list[dict[str, object]], as_json: bool) -> None:
    for row in rows if as_json else ():
        say_json(row)
    if not rows:
        remark("no topics are declared; 'securebroker topics create TOPIC' declares one")
    elif not as_json:
        cells = ((r["topic"], "created" if r["declared"] else "constraints", "yes" * bool(r["retained"])) for r in rows)
        say_table([("TOPIC", "DECLARED BY", "RETAINED"), *cells])
