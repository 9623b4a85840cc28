"""Pure decisions about jobs, records and nodes. Each takes the time as an argument."""
