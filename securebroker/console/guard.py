"""Keeps other users of the machine, and other sites in the browser, from using the console's certificate."""

import re
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

# The port is free, so that a tunnel can bring the page to another one. Any other name may be a stranger's.
_OUR_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?")

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """The token travels in a header, as a cookie would also go to every other port of this machine."""

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(24)

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not _OUR_HOST.fullmatch(host):
            raise web.HTTPForbidden(text="the console answers only as 127.0.0.1 or localhost")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="a page from another origin may not use the console")
        shown = request.headers.get("Authorization", "").encode(errors="replace")
        if request.method not in ("GET", "HEAD") and not secrets.compare_digest(shown, f"Bearer {self.token}".encode()):
            raise web.HTTPUnauthorized(text="open the whole address that 'securebroker console' printed")
        return await handler(request)

    async def add_headers(self, _: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(HEADERS)
