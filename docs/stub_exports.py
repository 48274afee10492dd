"""A griffe extension for the API page: `vlmlens` exports whatever its stub imports, as lazy_loader does."""

import ast

import griffe


class StubExports(griffe.Extension):
    def on_package(self, *, pkg, **_):
        if pkg.name != "vlmlens":
            return
        for statement in ast.parse(pkg.filepath.with_suffix(".pyi").read_text()).body:
            for name in (alias.name for alias in statement.names if statement.module):
                pkg.set_member(name, griffe.Alias(name, f"vlmlens.{statement.module}.{name}"))
                pkg[name].public = True
