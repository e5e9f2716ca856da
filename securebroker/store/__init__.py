"""What outlives the process: one interface of whole operations, and its implementation on SQLite."""
