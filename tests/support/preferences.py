"""What a server has stored of the page."""

import json
import sqlite3
from contextlib import closing


def preferences_of(server):
    with closing(sqlite3.connect(server.data / "gramarye.db")) as connection:
        return {name: json.loads(value) for name, value in connection.execute("SELECT name, value FROM preferences")}
