import logging
import threading

import pytest

from fewpatch import console
from fewpatch.console import Meter, progress


class Heard(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines, self.inner = [], threading.Event()

    def emit(self, record):
        self.lines.append(record.getMessage())
        if "loss" in self.lines[-1]:
            self.inner.set()


@pytest.fixture
def heard(monkeypatch, caplog):
    handler = Heard()
    caplog.set_level(logging.INFO, "fewpatch")
    monkeypatch.setattr(console.log, "handlers", [handler])
    return handler


def test_a_log_gets_lines_that_tell_of_all_the_work_under_way(heard, monkeypatch):
    monkeypatch.setattr(console, "LINE_EVERY_S", 0.01)
    threads = threading.active_count()
    with progress("Runs", 2, bar=False), progress("Training", 2000, 1000) as meter:
        meter(200)
        meter.note = "loss 0.500"
        assert heard.inner.wait(10)
    assert heard.lines[-1].startswith("Runs: 0 of 2. Training: 1,200 of 2,000, loss 0.500, about ")
    assert threading.active_count() <= threads


def test_short_work_logs_nothing(heard):
    with progress("Training", 3) as meter:
        meter(3)
    assert not heard.lines


def test_the_time_left_counts_only_this_runs_own_steps(monkeypatch):
    meter = Meter("Training", 1000, 700)
    meter(100)
    monkeypatch.setattr(console.time, "monotonic", lambda: meter._began + 150)
    assert str(meter) == "Training: 800 of 1,000, about 5 minutes left."
