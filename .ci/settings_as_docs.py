"""Lists each method's settings in the reference, with the defaults, help and bounds that `setting` gave them."""

from html import escape

import griffe

from latentfuse.methods import METHODS
from latentfuse.options import setting_fields


class SettingsAsDocs(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for name, method in METHODS.items():
            rows = []
            for key, field in setting_fields(method).items():
                help, bounds, choices = (field.metadata[it] for it in ("help", "bounds", "choices"))
                allowed = [f"`{it}`" for it in choices] + [f"{words} {it:,}" for words, it in bounds.items()]
                rows.append(f"| `{key}` | `{field.default!r}` | {escape(help)} | {', '.join(allowed)} |")
            table = ["| Setting | Default | Meaning | Allowed |", "|---|---|---|---|", *rows] if rows else []
            lines = ["", "", f"On the command line it is `--method {name}`.", "", *table]
            pkg["methods"][method.__name__].docstring.value += "\n".join(lines)
