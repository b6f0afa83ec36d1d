"""The docs keep up with the code."""

import os
import re
import sys

import r4d
from programs import attempt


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


def run_first_example(root, folder, old="", new=""):
    program = re.search(r"```python\n(.*?)```", (root / "README.md").read_text(), re.S)[1]
    assert old in program
    program = program.replace(old, new).replace("first-example", folder.name + str(os.getpid()))
    (folder / "first.py").write_text(program)
    return attempt(sys.executable, folder / "first.py")


def test_the_first_example_runs(root, tmp_path):
    done = run_first_example(root, tmp_path)
    assert done.stdout == "[6. 6. 6. 6.]\n" * 3, done.stderr


def test_the_first_example_would_show_an_error(root, tmp_path):
    done = run_first_example(root, tmp_path, "np.full(4,", "np.full(4 + rank,")
    assert (done.returncode, done.stdout) == (1, "")
    assert "r4d.errors.Mismatch" in done.stderr
