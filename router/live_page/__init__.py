"""The page at `/`."""

from fastapi import FastAPI


def add_live_page(app: FastAPI) -> None:
    pass
