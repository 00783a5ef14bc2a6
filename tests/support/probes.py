"""Reads a server's metrics and log, and talks to it below the level of an HTTP client."""

import http.client
import json
import re
from contextlib import closing, contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import wait_until


class Scrape:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name, **labels):
        chosen = [sample for sample in self.samples if sample.name == f"gramarye_{name}"]
        return sum(sample.value for sample in chosen if labels.items() <= sample.labels.items())


def scrape(server):
    return Scrape(server.http.get("/metrics").text)


def growth(server):
    """A function that says how much a metric has grown since this call."""
    before = scrape(server)
    return lambda name, **labels: scrape(server)(name, **labels) - before(name, **labels)


def wait_for_in_flight(server, count):
    wait_until(lambda: scrape(server)("requests_in_flight") == count, seconds=20)


def log_lines(server, request_id):
    return wait_until(lambda: [line for line in server.log.read_text().splitlines() if f"[{request_id}]" in line], 20)


@contextmanager
def pending_post(url, path, body, headers=None):
    """Sends the request and reads nothing. The client leaves when the block ends."""
    with closing(http.client.HTTPConnection("127.0.0.1", httpx.URL(url).port, timeout=20)) as connection:
        connection.request("POST", path, body and json.dumps(body), headers or {})
        yield connection


def error_from(connection):
    response = connection.getresponse()
    return response.status, json.load(response)["error"]["code"]


def api_url_of(server):
    return re.search(r" and (\S+)/v1\)", server.log.read_text())[1]
