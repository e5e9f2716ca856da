"""What outlives the process: one interface of whole operations, and its implementations on SQLite and PostgreSQL."""
