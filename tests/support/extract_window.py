"""The Extract tab, driven through the page's own events but with no browser."""

import csv
import io
import json
import re
import secrets
from dataclasses import asdict

from modules.grammar.field_table import FieldRows
from tests.support.server import wait_until

_JOB_ACTIONS = ("new", "open", "delete", "rename", "upload", "take", "examples", "remove-examples", "refresh")


class Window:
    """Holds the values of the page's components, and sends them with an event as a browser does."""

    def __init__(self, server):
        self._http, self._config = server.http, server.http.get("/config").json()
        self._values = {each["id"]: each["props"].get("value") for each in self._config["components"]}
        self._table, self._session = {}, secrets.token_hex(4)  # A session belongs to one user.
        self.parts = {}  # The HTML that handlers have sent, by element id.
        self._send(self._event("extract_load_form"))

    def __getitem__(self, name):
        return self._values[self._id(name)]

    def __setitem__(self, name, value):
        self._values[self._id(name)] = value

    @property
    def fields(self):
        return [row["name"] for row in self._table["table"]["rows"]]

    def set_fields(self, *rows):
        self._table["table"] = asdict(FieldRows(list(rows)))

    def click(self, action, **fields):
        name = "extract_manage_job" if action in _JOB_ACTIONS else "extract_manage_run"
        return self._send(self._event(name), action, **fields)

    def upload(self, action, name, rows):
        self.upload_files(action, {name: "".join(json.dumps(row) + "\n" for row in rows)})

    def upload_files(self, action, files):
        sent = (self._http.post(f"/page/uploads?name={name}", content=data) for name, data in files.items())
        self.click(action, tickets=" ".join(response.json()["ticket"] for response in sent))

    def shown(self, part, prefix="extract"):
        return self._http.get("/page/extract/progress").json()[f"{prefix}-{part}"]

    def run(self, action):
        self.click(action)
        assert not self["extract-problem"]
        wait_until(lambda: "Cancel" not in self.shown("actions"))
        return self.shown("progress")

    def download(self, **fields):
        self.click("download", suffix="csv", **fields)
        return list(
            csv.DictReader(io.StringIO(self._http.get("/page/extract/results/csv").content.decode("utf-8-sig")))
        )

    def job_key(self, name=None):
        pattern = rf'data-key="(\d+)"\s+title="{re.escape(name)}"' if name else r'data-key="(\d+)"[^>]*aria-current'
        return re.search(pattern, self["extract-jobs"])[1]

    def _event(self, name):
        return next(each for each in self._config["dependencies"] if each["api_name"] == name)

    def _id(self, name):
        own = self._event("extract_manage_run")["outputs"]
        found = (each for each in self._config["components"] if each["id"] in own)
        return next(each["id"] for each in found if name in (each["props"].get("label"), each["props"].get("elem_id")))

    def _send(self, event, action="", **fields):
        """Returns the toasts."""
        table = self._table and {"job": self._table["job"], "table": json.dumps(self._table["table"])}
        body = {"data": [self._values[each] for each in event["inputs"]], "fn_index": event["id"]}
        body |= {"session_hash": self._session, "event_data": {"action": action, **table, **fields}}
        data = self._http.post(f"/gradio_api/run/{event['api_name']}", json=body).json()["data"]
        for component, update in zip(event["outputs"], data, strict=True):
            is_update = isinstance(update, dict) and update.get("__type__") == "update"
            self._values[component] = update.get("value", self._values[component]) if is_update else update
        effects = {function: argument for _, function, argument in data[0]}
        self.parts |= {key: html for _, name, parts in data[0] if name == "showParts" for key, html in parts.items()}
        self._table = effects.get("open") or effects.get("write", self._table)
        return effects.get("toast", {}).get("text", "")
