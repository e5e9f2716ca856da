"""Sends readings. Usage: sensor.py URL DEGREES..."""

import sys

from securebroker import Client, Rejected

if len(sys.argv) < 3:
    sys.exit(__doc__)
url, *readings = sys.argv[1:]
with Client(url, ca="certs/ca.pem", cert="certs/sensor.pem") as client:
    for degrees in readings:
        try:
            client.publish("temperature", degrees)
            print(f"sensor: sent {degrees}")
        except Rejected as refusal:
            print(f"sensor: refused: {refusal.reason}")
