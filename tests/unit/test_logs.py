import io
import json
import logging
import threading
from contextlib import contextmanager, redirect_stderr
from unittest.mock import patch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from plugin.runtime import logs

log = logging.getLogger("plugin.test")


@contextmanager
def captured(log_format, verbosity=0):
    """The lines logged meanwhile. Logging is then put back as it was."""
    lines = []
    levels = {logger: logger.level for logger in (logging.root, logging.getLogger("plugin"))}
    with redirect_stderr(io.StringIO()) as stream, patch.object(logging.root, "handlers", []):
        logs.configure(log_format, verbosity)
        try:
            yield lines
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)
    lines += stream.getvalue().splitlines()


@given(st.text())
@example('a\nlevel=error\r\u2028\x85\x1b[2J"\ud800')
@example("plain\n")
def test_a_record_is_one_printable_line_whatever_its_values(value):
    for log_format in ("text", "json"):
        with captured(log_format) as lines, logs.context(claim=value):
            log.info("%s", value)
        assert len(lines) == 1
        assert lines[0].isprintable()
    assert json.loads(lines[0])["claim"] == value


def test_text_quotes_only_the_values_that_need_it():
    with captured("text") as lines, logs.context(claim="default/job", uid=""):
        log.warning("cannot prepare")
    assert lines[0].endswith(' level=warning msg="cannot prepare" claim=default/job uid=""')


def test_a_traceback_is_a_field_of_its_record():
    with captured("json") as lines:
        log.error("failed", exc_info=ValueError("first\nsecond"))
    [record] = map(json.loads, lines)
    assert record.keys() == {"time", "level", "msg", "traceback"}
    assert record["traceback"].endswith("ValueError: first\nsecond")


def test_a_claim_marks_only_the_lines_of_its_own_call():
    with captured("json") as lines:
        with logs.context(claim="default/job"):
            log.info("inside")
            other = threading.Thread(target=log.info, args=["another thread"])
            other.start()
            other.join()
        log.info("after")
    assert [json.loads(line).get("claim") for line in lines] == ["default/job", None, None]


@pytest.mark.parametrize(("verbosity", "messages"), [(4, ["info"]), (6, ["debug", "info"])])
def test_verbosity_adds_our_debug_lines_and_never_a_librarys(verbosity, messages):
    with captured("json", verbosity) as lines:
        log.debug("debug")
        log.info("info")
        logging.getLogger("some.library").debug("a bearer token")
    assert [json.loads(line)["msg"] for line in lines] == messages
