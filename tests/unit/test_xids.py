"""The XID table, the settings that change it, and what lifts a fault."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from plugin.cli.parsing import UsageError
from plugin.model.fault import Fault
from plugin.model.xids import TABLE, Action, Checkup, classify
from tests.support.offers import settings

PAGE = (Path(__file__).parents[2] / "docs/health.md").read_text()
FAULT = Fault(109, Action.RESET, "then", "boot", serial=1, uptime=1000)
PROBED = replace(FAULT, energy=9_000_000)


def test_the_page_shows_the_table():
    rows = re.findall(r"^\| `(\w+)` \| [^|]+ \| (\d[^|]*) \|$", PAGE, re.MULTILINE)
    spans = {action: re.findall(r"(\d+)(?: to (\d+))?", cell) for action, cell in rows}
    shown = {
        action: [xid for low, high in found for xid in range(int(low), int(high or low) + 1)]
        for action, found in spans.items()
    }
    assert shown == {action: sorted(xids) for action, xids in TABLE.items()}


@pytest.mark.parametrize(
    ("disable", "enable", "actions"),
    [
        ("", "", "application reset reboot probe"),
        ("48, nonsense,154", "", "application ignore reboot ignore"),
        ("48", "13,48,79", "reset reset reboot probe"),
        ("all", "13", "reset ignore ignore ignore"),
        ("all,48", "all", "application reset reboot probe"),
        ("ALL", "", None),
        ("13,xids", "nonsense", None),
    ],
)
def test_the_device_plugins_variables(disable, enable, actions):
    given = settings(DP_DISABLE_HEALTHCHECKS=disable, DP_ENABLE_HEALTHCHECKS=enable)
    found = " ".join(classify(xid, given.xid_overrides) for xid in (13, 48, 79, 154))
    assert (found if given.enabled("NVMLDeviceHealthCheck") else None) == actions


def test_xid_actions_beats_every_other_setting_and_refuses_nonsense():
    flags = ("--xid-actions=13=probe", "--additional-xids-to-ignore=13")
    assert classify(13, settings(*flags, DP_ENABLE_HEALTHCHECKS="13").xid_overrides) == "probe"
    with pytest.raises(UsageError, match="xid-actions"):
        settings("--xid-actions=13=explode")


@pytest.mark.parametrize(
    ("fault", "checkup", "rebound", "lifted"),
    [
        (PROBED, Checkup(energy=9_500_000), False, False),
        (PROBED, Checkup(energy=700_000), False, True),
        (PROBED, Checkup(energy=700_000, persistence=False), False, False),
        (FAULT, Checkup(energy=700_000, persistence=False), False, False),
        (PROBED, Checkup(energy=None), False, False),
        (PROBED, Checkup(energy=0), False, False),
        (PROBED, Checkup(energy=None), True, True),
        (PROBED, Checkup(energy=700_000, remap_pending=True), True, False),
        (PROBED.confirmed(Action.RESET), Checkup(energy=9_500_000), False, True),
        # The first answer comes 600 s after the fault: 70 W for all that time, or for 10 s.
        (FAULT, Checkup(energy=42_000_000), False, False),
        (FAULT, Checkup(energy=700_000), False, True),
    ],
)
def test_what_counts_as_a_reset(fault, checkup, rebound, lifted):
    assert (fault.after(checkup, 1600, rebound=rebound) is None) == lifted


def test_a_second_fault_needs_a_reset_of_its_own_and_the_graver_is_shown():
    lost = Fault(79, Action.REBOOT, "first", "boot", 1, energy=9_000_000, clears_on_probe=True)
    both = lost.joined(FAULT)
    assert "XID 79 at first; reboot" in str(both)
    assert both.after(Checkup(energy=700_000), 1001, rebound=False)
    assert "XID 109" in str(lost.joined(replace(FAULT, boot_id="next")))


def test_a_fault_that_a_probe_can_see_neither_lifts_nor_prolongs_an_earlier_one():
    both = PROBED.joined(replace(FAULT, xid=154, clears_on_probe=True))
    assert both.after(Checkup(energy=9_500_000), 1001, rebound=False)
    assert both.after(Checkup(energy=700_000), 1001, rebound=False) is None
