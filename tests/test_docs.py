"""The docs keep up with the code."""

import re

import r4d


def table():
    lines = ["| name | computes | needs |", "|---|---|---|"]
    for row in r4d.kernels():
        lines.append(f"| `{row['name']}` | {row['computes']} | {'; '.join(row['constraints'])} |")
    return "\n".join(lines)


def test_the_kernel_table_is_the_librarys(root):
    assert table() in (root / "docs/kernels.md").read_text(), f"it should be:\n{table()}"


def test_every_variable_is_on_one_page(root):
    sources = [root / "src/settings.rs", root / "build.rs", *root.glob("toolchains/*.rs")]
    read = {name for path in sources for name in re.findall(r'"(R4D_\w+)"', path.read_text())}
    assert read == set(re.findall(r"`(R4D_\w+)`", (root / "docs/settings.md").read_text()))


def test_links_lead_somewhere(root):
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
