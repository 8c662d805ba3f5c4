"""The examples in README.md and docs/ run, and their links resolve.

A page's code blocks run in order in an empty directory. All `python` blocks run in one namespace, and those with `>>>`
prompts run as doctests. A shell block runs if the preceding line is `<!-- test -->`. After `<!-- test: serve -->` it
runs in the background until the page ends. Port 8000 is replaced with a free port, and port 9092 with a real broker's.
README.md uses the installed `liquid-stream`. The other pages use a forked one, which starts with its kernels loaded.
"""

import doctest
import os
import re
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.processes import (
    REPOSITORY_ROOT,
    find_free_port,
    require_program,
    run_command,
    run_in_background,
    wait_until_ready,
)
from tests.service.forked_executable import create_forked_executable
from tests.service.harness import run_kafka_cluster

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(
    r"^(?: *<!-- (?P<mark>test.*?) -->\s*\n)? *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.M | re.S
)
BASH_COMMAND = ("bash", "-euo", "pipefail", "-c")


def find_examples(text):
    return [
        block
        for block in CODE_BLOCK_PATTERN.finditer(text)
        if block["mark"] or block["language"] in ("python", "pycon")
    ]


def run_page(text, name):
    port = find_free_port()
    if "<!-- test: serve -->" in text:
        text = re.sub(r"\b8000\b", str(port), text)
    namespace = {"__name__": "__main__"}
    with ExitStack() as servers:
        for block in find_examples(text):
            code = textwrap.dedent(block["code"])
            line_offset = text.count("\n", 0, block.start("code"))
            if block["mark"] == "test: serve":
                server = servers.enter_context(run_in_background(*BASH_COMMAND, code))
                wait_until_ready(server, f"http://127.0.0.1:{port}/readyz")
            elif block["language"] in ("sh", "bash"):
                run_command(*BASH_COMMAND, code)
            elif ">>>" in code:
                test = doctest.DocTestParser().get_doctest(code, namespace, name, name, line_offset)
                report = []
                runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
                assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)
                namespace = test.globs
            else:
                exec(compile("\n" * line_offset + code, name, "exec"), namespace)


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in [name for name in os.environ if name.startswith("LIQUID_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_examples(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text()
    with ExitStack() as servers:
        if page.name != "README.md":
            monkeypatch.setenv("PATH", servers.enter_context(create_forked_executable()), prepend=os.pathsep)
        if "localhost:9092" in text:
            for program in "java", "mvn", "kcat":
                require_program(program)
            (broker,) = servers.enter_context(run_kafka_cluster(1, tmp_path))
            text = text.replace("localhost:9092", broker.address)
        run_page(text, str(page))


@pytest.mark.parametrize(
    "text",
    [
        "```python\nx = 1\n```\n```python\nassert x == 2\n```",
        "```python\n>>> 1 + 1\n3\n```",
        "<!-- test -->\n```sh\nfalse | cat\ntrue\n```",
        "1. A list\n   <!-- test -->\n   ```sh\n   exit 3\n   ```",
        "<!-- test: serve -->\n```sh\nexit 1\n```",
    ],
)
def test_broken_example_fails(text):
    with pytest.raises(AssertionError):
        run_page(text, "page")


def test_forked_executable_forwards_output_and_exit_status(monkeypatch):
    with create_forked_executable() as directory:
        monkeypatch.setenv("PATH", directory, prepend=os.pathsep)
        assert run_command("liquid-stream", "--help").startswith("usage: liquid-stream")
        with pytest.raises(AssertionError, match=r"(?s)exited with 1.*port"):
            run_command("liquid-stream", "serve", env=os.environ | {"LIQUID_PORT": "not a number"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    def parse_anchors(path):
        headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", path.read_text()), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    prose = CODE_BLOCK_PATTERN.sub("", page.read_text())
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in parse_anchors(target), f"{name}#{anchor}"
