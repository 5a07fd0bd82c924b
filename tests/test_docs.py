"""The documentation's examples run, and its links resolve.

A documented command must exit with status 0, or end in a comment such as `# exit status 1`.
"""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, run_cli

MANUAL_PAGES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL_PAGES]
SCRIPTS = sorted((ROOT / "docs" / "examples").glob("*.py"))


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def find_commands(page):
    """Return the arguments and the expected exit status of each command."""
    text = "".join(find_code_blocks(page, "console")).replace("\\\n", " ")
    matches = re.findall(r"^\$ fsm-tooluse (.*?)(?:# exit status (\d+).*)?$", text, re.MULTILINE)
    return [(shlex.split(line, comments=True), int(status or 0)) for line, status in matches]


def run_python(script, directory):
    result = subprocess.run([sys.executable, script], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def working_directory(tmp_path):
    shutil.copytree(ROOT / "docs" / "examples", tmp_path / "docs" / "examples")
    return tmp_path


@pytest.mark.integration
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if find_code_blocks(page, "python") or find_commands(page)],
    ids=lambda page: page.name,
)
def test_page_examples_run_in_order(page, working_directory):
    (working_directory / "page.py").write_text("\n".join(find_code_blocks(page, "python")))
    run_python("page.py", working_directory)
    for arguments, expected_status in find_commands(page):
        result = run_cli(*arguments, cwd=working_directory)
        assert result.returncode == expected_status, (arguments, result.stderr)
        assert "Traceback" not in result.stderr


@pytest.mark.integration
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_example_script_runs(script, working_directory):
    run_python(script.relative_to(ROOT), working_directory)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def list_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_anchors_exist(page):
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#([^)]+)\)", page.read_text())
    broken_links = [
        f"{target}#{anchor}"
        for target, anchor in links
        if anchor not in list_anchors(page.parent / target if target else page)
    ]
    assert broken_links == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL_PAGES if f"(docs/{page.name})" not in readme] == []
