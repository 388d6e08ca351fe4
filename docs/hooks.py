"""What MkDocs needs to build pages that are written as plain Markdown.

The README is the front page, a linked source file becomes a page, and equations become MathML.
"""

import html
import os
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#]+")


def origin(uri):
    return ROOT / "README.md" if uri == "index.md" else DOCS / uri


def in_the_site(path):
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"source/{path.relative_to(ROOT).as_posix()}.md"


def as_page(path):
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not each.name.startswith("_"))
        return title + "\n".join(f"- `{name}`" for name in names)
    if path.suffix == ".md":  # A model's card, without its metadata and its own links.
        text = re.sub(r"\A---\n.*?\n---\n", "", path.read_text(), flags=re.DOTALL)
        return re.sub(r"\[([^]]*)\]\((?!https?:)[^)]*\)", r"\1", text)
    return f"{title}````\n{path.read_text()}\n````"


def on_files(files, config):
    files.append(File.generated(config, "index.md", content=origin("index.md").read_text()))
    pages = [origin(file.src_uri) for file in files.documentation_pages()]
    linked = {(p.parent / link).resolve() for p in pages for link in LINK.findall(p.read_text())}
    for path in linked:
        if path.exists() and (uri := in_the_site(path)).startswith("source/"):
            files.append(File.generated(config, uri, content=as_page(path)))


def on_page_markdown(markdown, page, **_):
    if (uri := page.file.src_uri).startswith("source/"):
        return markdown

    def moved(link):
        target = in_the_site((origin(uri).parent / link[0]).resolve())
        return os.path.relpath(target, Path(uri).parent)

    return LINK.sub(moved, markdown)


def on_page_content(content, **_):
    def rendered(found):
        display = "block" if found[2] == "[" else "inline"
        return found[1] + convert(html.unescape(found[3]), display=display)

    return re.sub(
        r'(class="arithmatex">)\\([(\[])(.*?)\\[)\]](?=</)', rendered, content, flags=re.DOTALL
    )
