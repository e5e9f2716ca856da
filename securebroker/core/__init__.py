"""Sessions, queues and the one publish path. It knows no socket and no wire format, and is handed the time."""
