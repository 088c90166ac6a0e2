"""The front doors, text, and the placement of each request. Imports no torch."""
