"""Runs a broker, the display, the sensor, and the display again."""

import logging
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from securebroker import Broker

HERE = Path(__file__).resolve().parent


def run(*words, **options):
    subprocess.run([sys.executable, *words], check=True, **options)


logging.disable()  # the broker would log the refusal too
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    for command in (["init"], ["issue", "sensor", "display"]):
        run("-m", "securebroker", "certs", *command, stdout=subprocess.DEVNULL)
    line = f'SSLListener --host 127.0.0.1 -p 0 --topics declared --constraints "{HERE / "constraints.ini"}"'
    with Broker(line) as broker:
        run(HERE / "display.py", broker.url, "0")
        run(HERE / "sensor.py", broker.url, "20.5", "21.0", "999", "21.5", "22.0")
        run(HERE / "display.py", broker.url, "4")
