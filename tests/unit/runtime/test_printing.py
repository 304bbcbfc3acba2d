"""Which of the actors' printed lines reach the console."""

import logging
import sys
import threading

from click.testing import CliRunner

from orchestrator.cli import main
from orchestrator.runtime import printing
from orchestrator.runtime.printing import Capture, Console
from tests.support.dashboards import Script


def printed_by(*steps_and_lines):
    now = [0]
    capture = Capture(lambda: now[0])
    for now[0], line in steps_and_lines:
        capture.add(line)
    return capture.take()


def test_what_every_worker_prints_is_shown_once_and_a_repeat_within_one_worker_stays():
    summary = [(0, "---"), (0, "dense"), (0, "---")]
    console = Console()
    console.add(printed_by(*summary, (0, "shard 0"), (5, "epoch")))
    console.add(printed_by(*summary, (0, "shard 1")))
    console.add(printed_by(*summary, (5, "epoch"), (10, "epoch")))  # a replacement
    assert console.take() == ["---", "dense", "---", "shard 0", "epoch", "shard 1", "epoch"]


def test_a_flood_is_cut_short_with_one_notice():
    now = [0.0]
    capture, console = Capture(lambda: 0, lambda: now[0]), Console()
    for number in range(5000):
        capture.add(str(number))
    now[0] += 1
    capture.add("later")
    console.add(capture.take())
    assert console.take() == [*map(str, range(2000)), printing.TOO_MANY, "later"]


def test_stdout_and_the_users_own_stderr_are_taken_and_the_log_keeps_all(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.stdout)
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    capture = Capture(lambda: 0)
    capture.install()
    print("10%\r50%\r100%", end="")
    print("\ntwo", "words")
    print("mine", file=sys.stderr)
    print("no newline", end="")
    record = logging.makeLogRecord({"msg": "a library's"})
    library = threading.Thread(target=logging.StreamHandler(sys.stderr).emit, args=[record])
    library.start()
    library.join()
    assert [line.text for line in capture.take()] == ["100%", "two words", "mine", "no newline"]
    assert capsys.readouterr().err == "mine\na library's\n"


def test_orch_logs_shows_a_last_line_that_has_no_newline(tmp_path):
    script = Script(tmp_path, "a").begin()
    script.store.append("logs/worker-0.log", b"first\nlast words")
    script.end("failed")
    for flags in [], ["--follow"]:
        lines = CliRunner().invoke(main, ["logs", script.folder.location, *flags]).stdout
        printed = [line for line in lines.splitlines() if line.startswith("[worker-0]")]
        assert printed == ["[worker-0] first", "[worker-0] last words"]
