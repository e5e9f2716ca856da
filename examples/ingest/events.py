"""A server that sends 400 lines to whoever connects, some of them dirty. It prints its port."""

import json
import socket

with socket.create_server(("127.0.0.1", 0)) as server:
    print(server.getsockname()[1], flush=True)
    connection, _ = server.accept()
    with connection, connection.makefile("w") as lines:
        for n in range(1, 401):
            event = {"n": n, "level": "debug" if n % 4 == 0 else "info", "password": "hunter2", "card": {"number": n}}
            print("not JSON" if n == 199 else json.dumps(event), file=lines)
        lines.flush()
        connection.recv(1)  # until the recipe leaves
