"""MQTT 3.1.1 and 5 packets and their codec, for both ends of a connection. No I/O."""
