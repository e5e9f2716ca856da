"""Commands of the certificate authority."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Make a CA and issue certificates.", no_args_is_help=True)

Folder = Annotated[Path, typer.Option("--dir", help="Folder of the CA and its certificates.")]


@app.command("init")
def init(
    clients: Annotated[list[str] | None, typer.Argument(metavar="[CLIENT]...", help="Further clients.")] = None,
    folder: Folder = Path("certs"),
    hosts: Annotated[
        list[str] | None, typer.Option("--host", help="A further name or address of the broker; repeatable.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the broker's certificate. Never the CA.")] = False,
) -> None:
    """Make what is missing of the CA and the certificates for the broker, admin and client.

    \b
      securebroker certs init --host mqtt.example.com
    """
    from ..security.authority import Authority

    made = 0
    for issued in Authority(folder).init(hosts or (), clients or (), force):
        print(issued)
        made += 1
    if not made:
        print(f"Kept the CA and certificates in {folder}; none was missing")


@app.command("issue")
def issue(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The identity of each client.")],
    folder: Folder = Path("certs"),
    force: Annotated[bool, typer.Option("--force", help="Replace certificates of the same name.")] = False,
) -> None:
    """Issue client certificates.

    \b
      securebroker certs issue pump-7 pump-8
    """
    from ..security.authority import Authority

    for issued in Authority(folder).issue(names, force):
        print(issued)
