"""`unpad inspect`: the recurrent layers of a file."""

import argparse
import textwrap
from typing import Any

from .._files import Entry, contents

SUMMARY = "List the recurrent layers of a model file, with their nodes or keys, or say why there is none."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="any file that unpad.Rnn.load reads")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    found = contents(arguments.file)
    parts = "nodes" if found.format == "ONNX" else "keys"

    def described(entry: Entry) -> dict[str, Any]:
        sizes = entry.info._asdict() if entry.info else {}
        return {"name": entry.name, **sizes, parts: entry.parts, "error": entry.error}

    layers = [described(entry) for entry in found.entries]
    return {"file": arguments.file, "format": found.format, "layers": layers, "reason": found.absence}


def _heading(layer: dict[str, Any]) -> str:
    if "cell" not in layer:
        return "refused"
    directions = 2 if layer["bidirectional"] else 1
    facts = [str(layer["input_size"]), str(layer["hidden_size"])]
    if layer["output_size"] != directions * layer["hidden_size"]:
        facts.append(f"output of {layer['output_size']}")
    if layer["num_layers"] > 1:
        facts.append(f"{layer['num_layers']} layers")
    if layer["bidirectional"]:
        facts.append("bidirectional")
    return f"{layer['cell'].upper()}({', '.join(facts)})"


def _paragraph(text: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent="  ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def as_text(report: dict[str, Any]) -> str:
    count = len(report["layers"])
    lines = [f"{report['file']} ({report['format']}): {count or 'no'} recurrent layer{'s' if count > 1 else ''}"]
    if report["reason"]:
        lines.append(_paragraph(report["reason"]))
    for layer in report["layers"]:
        parts = "nodes" if "nodes" in layer else "keys"
        lines += ["", f'"{layer["name"]}": {_heading(layer)}', _paragraph(f"{parts}: {', '.join(layer[parts])}")]
        if layer["error"]:
            lines.append(_paragraph(f"error: {layer['error']}"))
    return "\n".join(lines)
