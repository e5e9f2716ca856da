"""What a configuration line comes to."""

from dataclasses import dataclass, field
from pathlib import Path

DEFAULT_PORT = 5434
LOOPBACK = "127.0.0.1"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class TlsFiles:
    keystore: Path = Path("certs/broker.pem")
    truststore: Path = Path("certs/ca.pem")
    key: Path | None = None
    """None: inside the key store, or in the `.key` file beside it."""


@dataclass(frozen=True)
class ListenerSettings:
    port: int = DEFAULT_PORT
    host: str | None = None
    """None: every address with TLS, and loopback without."""
    tls: TlsFiles | None = None

    @property
    def local_url(self) -> str:
        """Where a client on the broker's machine finds this listener."""
        everywhere = {"0.0.0.0": LOOPBACK, "::": "::1"}
        host = everywhere.get(self.host, self.host) if self.host else "localhost" if self.tls else LOOPBACK
        return f"{'mqtts' if self.tls else 'mqtt'}://{format_address(host, self.port)}"


@dataclass(frozen=True)
class Limits:
    """None is unlimited."""

    max_message_bytes: int | None = 4 * 2**20
    max_connections: int | None = 20_000
    max_session_expiry_s: int | None = 30 * 86400
    max_keepalive_s: int | None = None
    max_dead_letters: int | None = 100_000
    max_dead_letter_bytes: int | None = 64 * 2**20

    def __str__(self) -> str:
        limits = (
            ("message", self.max_message_bytes, " bytes"),
            ("connections", self.max_connections, ""),
            ("session expiry", self.max_session_expiry_s, " s"),
            ("keep-alive", self.max_keepalive_s, " s"),
            ("dead letters", self.max_dead_letters, ""),
            ("their size", self.max_dead_letter_bytes, " bytes"),
        )
        return ", ".join(f"{name} {f'{value}{unit}' if value else 'unlimited'}" for name, value, unit in limits)


@dataclass(frozen=True)
class Settings:
    listeners: list[ListenerSettings]
    constraints: Path = Path("constraints.ini")
    data: Path = Path("data")
    admins: tuple[str, ...] = ("admin",)
    limits: Limits = Limits()
    base: Path = Path()
    """The folder that relative paths started from."""
    source: Path | None = None
    """The file that held the line, if one did."""
    warnings: list[str] = field(default_factory=list)
