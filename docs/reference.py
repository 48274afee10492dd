"""python -m docs.reference: write docs/reference/api.md from the docstrings, as Markdown that needs no site."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

PAGE = Path(__file__).parent / "reference" / "api.md"

# Members that only the package's own layers call. They are neither shown nor promised.
HIDDEN = re.compile(
    "^_|^(appended|asker|check_inputs|chunk|compile|each_chunk|encoded|encoded_if_possible|features_of|fetched|"
    "from_leads|from_losses|full_widths|group_bounds|heads_by_layer|in_blocks|in_row|keep_features|kind|"
    "layers_with_it|listed_as|longest_answer|matched|measures_ends|named_layers|needs_all_rows|of_run|paired|"
    "preprocessed|prompter|reader|reading_for|reading_on_plain_model|relative|require_places|resumable_column|"
    "row_indices|selector|setup|some_replies|source_reply|success|tapped|top_among|touches_tower|whole_vocabulary|widths|"
    "with_rows|written|written_ranks|zero_filled)$"
)
CORE_SECTIONS = {
    "model": "The model",
    "inputs": "Inputs",
    "activations": "Sites and activations",
    "edits": "Edits",
    "readout": "Metrics and lenses",
    "sweeps": "Sweeps",
    "relevance": "Saliency, sinks and localising heads",
    "explorer": "The explorer",
    "plots": "The explorer",
    "learning": "Learned subspaces, vectors, lenses and autoencoders",
}
PACKAGE_SECTIONS = {
    "vlmlens.inputs.at": "Selectors",
    "vlmlens.circuits": "Circuits",
    "vlmlens.analysis": "Analysis",
    "vlmlens.plots": "Figures",
    "vlmlens.runs": "Runs",
    "vlmlens.tasks": "Tasks",
    "vlmlens.studies": "Studies of your own data",
    "vlmlens.binding": "Binding studies",
    "vlmlens.composition": "Composition studies",
    "vlmlens.small_models": "Small trained models",
    "vlmlens.composition.mechanisms": "Composition mechanisms",
    "vlmlens.composition.detectors": "Composition detectors",
    "vlmlens.model.adapter": "Adapters",
    "vlmlens_adapters.parts": "Parts of a decoder",
    "vlmlens_adapters.geometry": "Geometry for adapters",
}
OPENING = """# API

These names and their arguments keep working in later versions. Whatever is not listed here is internal.
[Concepts](../concepts.md) defines the terms. A type such as `Float[Tensor, "row layer"]` names a tensor's axes.
`python -m docs.reference` writes this page from the docstrings.
"""


def page():
    sections = defaultdict(list, {title: [] for title in CORE_SECTIONS.values()})
    for name, value in public_names("vlmlens"):
        sections[CORE_SECTIONS[value.__module__.split(".")[1]]] += entry("vlmlens", name, value)
    for package, title in PACKAGE_SECTIONS.items():
        for name, value in public_names(package):
            sections[title] += entry(package, name, value)
    contents = "\n".join(f"- [{title}](#{title.lower().replace(',', '').replace(' ', '-')})" for title in sections)
    blocks = [block for title, entries in sections.items() for block in (f"## {title}", *entries)]
    return "\n\n".join([OPENING.strip(), contents, *filter(None, blocks)]) + "\n"


def public_names(package):
    module = importlib.import_module(package)
    defined = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == package]
    names = ["Adapter"] if package == "vlmlens.model.adapter" else getattr(module, "__all__", defined)
    values = {name: getattr(module, name) for name in names if not name.startswith("_")}
    return [(name, value) for name, value in values.items() if not inspect.ismodule(value)]


def entry(package, name, value):
    heading = f"### `{package.replace('inputs.at', 'at')}.{name}`"
    if inspect.isfunction(value):
        return [heading, signature(name, value), prose(value.__doc__)]
    if not inspect.isclass(value):
        return [heading, prose(assignments(sys.modules[package])[name][1])]

    ours = [base for base in value.__mro__ if base.__module__.startswith("vlmlens")]
    blocks = [heading]
    constructor = next((vars(base)["__init__"] for base in ours if "__init__" in vars(base)), None)
    if (
        constructor
        and constructor.__code__.co_filename.endswith(".py")
        and constructor.__module__.startswith("vlmlens")
    ):
        blocks.append(signature(name, constructor))
    blocks.append(prose(ast.get_docstring(tree(value))))
    fields = {
        key: field for base in reversed(ours) for key, field in assignments(base).items() if not HIDDEN.search(key)
    }
    blocks.append(
        "\n".join(f"- `{code}`" + (f": {' '.join(doc.split())}" if doc else "") for code, doc in fields.values())
    )
    members = {key: member for base in reversed(ours) for key, member in vars(base).items() if not HIDDEN.search(key)}
    for key, member in members.items():
        is_property = isinstance(member, property | cached_property)
        function = next(
            (getattr(member, part) for part in ("fget", "func", "__func__") if hasattr(member, part)), member
        )
        if inspect.isfunction(function):
            blocks += [
                f"#### `{name}.{key}`",
                signature(key, function, is_property),
                prose(inspect.getdoc(getattr(value, key))),
            ]
    return blocks


@cache
def tree(value):
    parsed = ast.parse(textwrap.dedent(inspect.getsource(value)))
    return parsed if inspect.ismodule(value) else parsed.body[0]


def assignments(owner):
    """The code and the docstring of each name that a module or a class assigns."""
    found = {}
    for statement, following in pairwise([*tree(owner).body, None]):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
            doc = following.value.value if isinstance(following, ast.Expr) else None
            found[ast.unparse(target)] = ast.unparse(statement), doc
    return found


def signature(name, function, is_property=False):
    definition = tree(inspect.unwrap(function))
    returns = "" if definition.returns is None else ast.unparse(definition.returns)
    if is_property:
        return f"```python\n{name}: {returns}\n```"
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(definition.args))
    code = f"{name}({arguments})" + (f" -> {returns}" if returns not in ("", "None") else "")
    lines = textwrap.wrap(re.sub(r"(?<!,) ", "\0", code), 110, subsequent_indent="    ", break_long_words=False)
    return "```python\n" + "\n".join(lines).replace("\0", " ") + "\n```"


def prose(docstring):
    """The docstring, with its `Args:` as a list."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(docstring or ""))
    text = re.sub(r"^ {4}(\*{0,2}\w+):", r"- `\1`:", text, flags=re.M)
    return text.replace("Args:\n", "").replace("Returns:\n    ", "Returns: ")


if __name__ == "__main__":
    PAGE.write_text(page())
