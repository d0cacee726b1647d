"""The manual's examples run, and its tables match the product."""

import re
import runpy
from pathlib import Path

import pytest
from typer.main import get_command

import siftlake
from siftlake import defaults
from siftlake.cli.app import app
from siftlake.lake.sql_guard import PUBLIC_VIEWS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def find_code_blocks(language):
    blocks = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)
    assert blocks
    return blocks


def test_python_and_sql_examples_run(photos, tmp_path, monkeypatch, tiny_vit):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(defaults, "ENCODER", str(tiny_vit))
    for code in find_code_blocks("python"):
        exec(code, {})
    for query in find_code_blocks("sql"):
        assert len(siftlake.sql("lake", query)), query


def test_shell_examples_use_real_commands_and_options():
    commands = get_command(app).commands
    lines = re.findall(r"^siftlake (\w[\w-]*)(.*)", "".join(find_code_blocks("sh")), re.MULTILINE)
    assert lines
    for name, arguments in lines:
        flags = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert set(re.findall(r" (--?[a-z-]+)", arguments)) <= flags, name


@pytest.mark.parametrize("view", sorted(set(PUBLIC_VIEWS) - {"label_history"}))
def test_views_have_the_documented_columns(small_lake, view):
    documented = re.search(rf"^\| `{view}` \| `(.*?)`", (ROOT / "docs/sql.md").read_text(), re.MULTILINE)[1].split(", ")
    assert siftlake.sql(small_lake, f"FROM {view}").columns == documented


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_api_reference_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "scripts/write_api_reference.py"))
    assert (ROOT / "docs/api.md").read_text() == generator["render_reference"](), "Run scripts/write_api_reference.py"


def test_the_command_table_lists_every_command():
    documented = set(re.findall(r"`(\w[\w-]*)[^`]*`", (ROOT / "docs/commands.md").read_text()))
    assert set(get_command(app).commands) <= documented
