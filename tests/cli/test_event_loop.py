"""The server's timers fire on fixed ticks."""

import selectors
from unittest import mock

import pytest

from modules.cli import serve


@pytest.mark.parametrize(
    ("now", "asked", "waited"),
    [(100.003, 0.001, 0.017), (100.011, 0.001, 0.009), (100.011, 0.2, 0.209), (100.011, 0, 0), (100.011, None, None)],
)
def test_a_wait_ends_on_the_same_tick_whenever_it_began(now, asked, waited):
    waits, select = [], selectors.DefaultSelector.select

    def record(self, timeout):
        """Shared servers have loops of their own in other threads."""
        return waits.append(timeout) if self is selector else select(self, timeout)

    with (
        serve._CoalescingSelector() as selector,
        mock.patch.object(selectors.DefaultSelector, "select", record),
        mock.patch.object(serve, "time", mock.Mock(monotonic=lambda: now)),
    ):
        selector.select(asked)
    assert waits == [pytest.approx(waited)]
