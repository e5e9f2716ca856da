"""The sockets that clients connect to."""

import asyncio
import errno
import ipaddress
import os
import socket
from functools import partial

from ..config.settings import LOOPBACK, ListenerSettings, format_address
from ..errors import SecureBrokerError
from ..logs import log, printable
from .channel import Channel, Doorway
from .parts import Certificates

ACCEPT_BACKLOG = 4096  # connections that the kernel holds for us, as when a whole fleet returns at once

_ADVICE = {
    errno.EADDRINUSE: "; stop the program that has the port, or choose another with -p",
    errno.EACCES: "; choose a port above 1023 with -p",
    errno.EADDRNOTAVAIL: "; --host takes an address of this machine",
}


class Listener:
    def __init__(self, settings: ListenerSettings) -> None:
        """Loads the certificates, and binds nothing yet."""
        self.settings = settings
        self.port = settings.port
        self.host = settings.host or ("0.0.0.0" if settings.tls else LOOPBACK)
        self.certificates = Certificates(settings.tls) if settings.tls else None
        self.is_loopback = False
        """Known once it is open."""
        self._server: asyncio.Server | None = None

    def __str__(self) -> str:
        tls = self.settings.tls
        if tls is None:
            return f"TCPListener on {format_address(self.host, self.port)}: no TLS, and every client is anonymous"
        return (
            f"SSLListener on {format_address(self.host, self.port)}: shows {tls.keystore}, "
            f"admits clients signed by {tls.truststore}"
        )

    async def open(self, doorway: Doorway) -> None:
        try:
            sock = self._bind()
        except (OSError, UnicodeError) as error:
            code = getattr(error, "errno", None) or 0
            cause = os.strerror(code) if code > 0 else "no such host; --host takes an address of this machine"
            where = printable(format_address(self.host, self.port))
            raise SecureBrokerError(f"cannot listen on {where}: {cause}{_ADVICE.get(code, '')}") from None
        address, self.port = sock.getsockname()[:2]
        self.is_loopback = ipaddress.ip_address(address).is_loopback
        accept = partial(self._accept, doorway)
        self._server = await asyncio.get_running_loop().create_server(accept, sock=sock, backlog=ACCEPT_BACKLOG)
        log.info("%s", self)
        if not self.settings.tls and self.settings.host is None:
            log.info("only this machine can connect; add --host 0.0.0.0 to let others in")
        elif not self.settings.tls and not self.is_loopback:
            log.warning("anyone who can reach port %d may use every topic; an SSLListener keeps them out", self.port)

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _accept(self, doorway: Doorway) -> Channel:
        return Channel(doorway, self.certificates.value.context if self.certificates else None)

    def _bind(self) -> socket.socket:
        if self.settings.tls and self.settings.host is None and socket.has_dualstack_ipv6():
            return socket.create_server(("::", self.port), family=socket.AF_INET6, dualstack_ipv6=True)
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
