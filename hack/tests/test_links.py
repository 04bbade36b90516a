"""Every relative link and anchor in the manual leads somewhere."""

from __future__ import annotations

import re
import tempfile
import unittest
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).resolve().parent.parent.parent


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """The ids that GitHub gives to the page's headings. A repeated one gets a number."""
    found: set[str] = set()
    for heading in re.findall(r"(?m)^#+ +(.*?) *$", prose(page)):
        anchor = stem = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{stem}-{repeats}"
        found.add(anchor)
    return found


def links(page: Path) -> list[str]:
    text = re.sub(r"`[^`\n]*`", "code", prose(page))
    targets = re.findall(r"\]\(([^)\s]*)[^)]*\)", text) + re.findall(r"(?m)^\[[^\]]+\]: +(\S+)", text)
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def broken_links(page: Path) -> list[str]:
    def resolves(link: str) -> bool:
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or (target.suffix == ".md" and anchor in anchors(target)))

    return [link for link in links(page) if not resolves(link)]


class Links(unittest.TestCase):
    def test_every_link_resolves(self) -> None:
        pages = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
        broken = [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)]
        self.assertEqual(broken, [], "\n" + "\n".join(broken))

    def test_the_readme_links_to_every_page(self) -> None:
        pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md")}
        self.assertEqual(pages - set(links(ROOT / "README.md")), set())

    def test_a_missing_file_or_heading_is_found(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            page = Path(folder) / "page.md"
            page.write_text(
                "# What `--apply` does\n```sh\n# comment [a](code.md)\n```\n"
                "[a](#what---apply-does) [`b`](gone.md) [c](page.md#comment) [d](https://example.com/#e)\n"
            )
            self.assertEqual(broken_links(page), ["gone.md", "page.md#comment"])
