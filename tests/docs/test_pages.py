"""What can be checked without running anything: links, commands, and the reference."""

import re
import runpy
import shlex
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import yaml

from docs.pages import FENCED, PAGES, ROOT, blocks_of, name_of, strop_arguments
from strop.cli import COMMANDS
from strop.cli.parser import parse_command
from strop.options import parse_options


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them."""
    seen = Counter()
    for title in re.findall(r"(?m)^#+ (.+)", prose_of(page)):
        anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links_of(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_links_lead_somewhere():
    anchors = {page: {"", *anchors_of(page)} for page in PAGES}
    broken = [
        f"{name_of(page)}: {name_of(target)}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or anchor not in anchors.get(target, {""})
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links_of(ROOT / "README.md")}
    assert [name_of(page) for page in ROOT.glob("docs/**/*.md") if page not in listed] == []


def test_the_reference_is_current():
    script = runpy.run_path(ROOT / "scripts/reference.py")
    written = script["PAGE"].read_text(encoding="utf-8")
    is_current = written == script["render"]()
    assert is_current, "Run: python scripts/reference.py"
    typed = set(re.findall(r"(?m)^\| `(\w+)` \| [^ |]", written))
    assert typed == {name for command in COMMANDS.values() for name in command.schema.model_fields}


def test_extras_and_make_targets_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert {"ui"} <= set(re.findall(r"\.\[(\w+)\]", text)) <= extras.keys()
    assert {"test"} <= set(re.findall(r"(?m)(?:^|`)make ([\w-]+)(?:`|$| +#)", text)) <= set(targets)
    assert not re.search(r"pip install '?strop", text), "Strop is not on PyPI."


def test_commands_and_configs_parse(tmp_path, monkeypatch):
    """Those that no test runs too."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    blocks = [(page, block) for page in PAGES for block in blocks_of(page)]
    calls = []
    for number, (page, block) in enumerate(blocks):
        if block.language == "yaml":
            config = block.file or Path(f"{number}.yaml")
            config.write_text(block.text, encoding="utf-8")
            rest = {"model": "m", "dataset": "d"}.items()  # for an excerpt
            given = yaml.safe_load(block.text)
            flags = [f"--{k}={v}" for k, v in rest if not block.file and k not in given]
            calls.append((page, ["train", str(config), *flags]))
        calls += [(page, found) for found in map(strop_arguments, block.commands) if found]
    refused = []
    for page, arguments in calls:
        try:
            call = parse_command(COMMANDS, arguments)
            if call.options.keys() != {"resume", "output_dir"}:  # the run has the rest
                parse_options(COMMANDS[call.name].schema, call.options, call.config)
        except ValueError as error:
            refused.append(f"{name_of(page)}: strop {shlex.join(arguments)}: {error}")
    assert refused == []
    assert {arguments[0] for _, arguments in calls} == COMMANDS.keys()


@pytest.mark.parametrize("name", ["sums", "reminders"])
def test_example_data_is_what_its_script_writes(name, tmp_path):
    runpy.run_path(ROOT / "examples" / name / "make_data.py")["main"](tmp_path)
    written, kept = (
        {path.name: path.read_bytes() for path in folder.glob("*.jsonl")}
        for folder in (tmp_path, ROOT / "examples" / name)
    )
    assert written == kept != {}


def test_rows_in_the_guides_are_the_examples():
    rows = {row for path in ROOT.glob("examples/*/*.jsonl") for row in path.read_text().split("\n")}
    blocks = [block for page in ROOT.glob("docs/guides/*.md") for block in blocks_of(page)]
    assert set() < {block.text.strip() for block in blocks if block.language == "json"} <= rows
