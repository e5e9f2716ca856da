"""Takes lines, prints each, and acknowledges it. Usage: back_end.py PORT SECONDS_FOR_EACH"""

import socket
import sys
import time

if len(sys.argv) != 3:
    sys.exit(__doc__)
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
    for line in connection.makefile():
        time.sleep(float(sys.argv[2]))
        print(line, end="", flush=True)
        connection.sendall(b"ok\n")
