"""What the manual shows, it does."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from support.programs import ROOT, run
from support.rules import reason_for

from securebroker.config.line import SWITCHES
from securebroker.constraints import parse_constraints
from securebroker.constraints.validators import VALIDATORS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_readme_session_goes_as_shown(site, tmp_path):
    steps = re.findall(r"\$ securebroker (.*)\n([^$]*)", example("README.md", "console"))
    assert len(steps) == 3
    for command, output in steps:
        done = run(*shlex.split(command), cwd=tmp_path)
        assert done.stderr + done.stdout == output


def test_readme_program_gets_its_own_reading(site, tmp_path):
    program = example("README.md", "python").replace("5434", str(site.port)) + "        break\n"
    assert run("-c", program, command=[sys.executable], cwd=tmp_path).stdout == "sensors/7/temp 22\n"


def test_sdk_example_prints_what_its_comments_say(tmp_path):
    program = example("docs/clients.md", "python")
    assert run("-c", program, command=[sys.executable], cwd=tmp_path).stdout.splitlines() == re.findall(
        "# (.*)", program
    )


def test_constraints_example_gives_the_refusal_shown():
    constraints = parse_constraints(example("docs/constraints.md", "ini"), "constraints.ini", Path())
    reason = reason_for(constraints, "sensors/7/temp", b"300")
    assert f"`{reason}`" in (ROOT / "docs/constraints.md").read_text()


def test_every_switch_and_rule_is_described():
    text = "".join(page.read_text() for page in PAGES)
    names = [f"`{name}`" for switch in SWITCHES for name in switch.names] + [f"`{name}=" for name in VALIDATORS]
    assert [name for name in names if name not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
