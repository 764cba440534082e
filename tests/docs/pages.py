"""The files and the commands that a page of the docs shows."""

import re
import shlex

from rig.processes import ROOT


class Page:
    def __init__(self, name):
        self.path = (ROOT / "docs" / name).resolve()
        self.text = self.path.read_text()

    @property
    def prose(self):
        return re.sub(r"^```.*?^```", "", self.text, flags=re.DOTALL | re.MULTILINE)

    @property
    def anchors(self):
        headings = re.findall(r"^#+ (.*)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    @property
    def links(self):
        """The file and the anchor of each link within the project."""
        found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", self.prose)
        return [(self.path.parent / file if file else self.path, anchor) for file, anchor in found]

    def blocks(self, language=r"\w+"):
        return re.findall(rf"^```{language}\n(.*?)^```", self.text, re.DOTALL | re.MULTILINE)

    @property
    def files(self):
        """A block is a file if its first comment is a file's name."""
        named = ((re.match(r"(?:#!.*\n)?# (\w+\.\w+)\n", block), block) for block in self.blocks())
        return {name[1]: block for name, block in named if name}

    @property
    def commands(self):
        """The words of each `flodl-lightning` command, without `srun` or a variable before it."""
        lines = "".join(self.blocks("bash")).replace("\\\n", "").splitlines()
        split = (shlex.split(re.sub(r"^(srun|\w+=\w+) ", "", line), comments=True) for line in lines)
        return [words[1:] for words in split if words[:1] == ["flodl-lightning"]]

    def command(self, *having):
        """The first with all of these words."""
        return next(words for words in self.commands if set(having) <= set(words))

    def write(self, folder):
        for name, text in self.files.items():
            (folder / name).write_text(text)


def on_loopback(words, port):
    """The same command with both machines on this one."""
    if words[0] in ("launch", "probe"):
        return [words[0], "--bind", "127.0.0.1", "--port", str(port), *words[1:]]
    return [word.replace("workstation:1337", f"127.0.0.1:{port}") for word in words]


TUTORIAL = Page("tutorial.md")
RECIPES = Page("recipes.md")
EVERY_PAGE = [Page(path) for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]]
