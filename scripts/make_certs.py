#!/usr/bin/env python3
"""Makes what is missing of a CA and the certificates for the broker, admin, client and any CLIENT named.

    python scripts/make_certs.py [--dir certs] [--host NAME]... [CLIENT...]

This is `securebroker certs init`, for a clone in which nothing is installed yet.
"""

import subprocess
import sys
from importlib.util import find_spec

from environment import prepare

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: securebroker needs Python 3.11 or later")
    python = sys.executable if find_spec("securebroker") else prepare()
    sys.exit(subprocess.call([python, "-m", "securebroker", "certs", "init", *sys.argv[1:]]))
