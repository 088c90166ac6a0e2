"""The chaos run: real processes are killed, frozen, drained and cut off, and no output may change."""
