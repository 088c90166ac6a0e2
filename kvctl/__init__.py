"""The `kvrelay` command, and the processes that it starts."""
