"""Runs the event server, the recipe, and a fast and a slow back end. It needs no broker."""

import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector

CLEAN_EVENTS = 299

with ExitStack() as stack, DefaultSelector() as outputs:

    def start(*words, **pipes):
        process = subprocess.Popen([sys.executable, *words], cwd=Path(__file__).parent, bufsize=0, **pipes)
        stack.enter_context(process)
        stack.callback(process.terminate)
        return process

    upstream = start("events.py", stdout=subprocess.PIPE).stdout.readline().decode().strip()
    recipe = start("-m", "securebroker", "run", "ingest", upstream, "port=0", stderr=subprocess.PIPE)
    port = next(line for line in recipe.stderr if b"listening on" in line).decode().rpartition(":")[2].strip()
    for name, seconds in (("fast", "0.005"), ("slow", "0.025")):
        outputs.register(start("back_end.py", port, seconds, stdout=subprocess.PIPE).stdout, EVENT_READ, name)
    handled = Counter()
    while handled.total() < CLEAN_EVENTS:
        for key, _ in outputs.select():
            line = key.fileobj.readline().decode() or sys.exit(f"the {key.data} back end has stopped")
            handled[key.data] += 1
            if handled[key.data] == 1:
                print(f"{key.data} back end: its first event is {line}", end="", flush=True)
    recipe.terminate()
    print(f"the fast back end handled {handled['fast']}, and the slow one {handled['slow']}\n")
    print("".join(line.decode() for line in recipe.stderr if not line[:1].isdigit()), end="")
