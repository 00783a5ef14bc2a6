"""Fuzzes the constraint readers. Only our own error may come out of them.

.venv/bin/pip install atheris
.venv/bin/python -m benchmarks.fuzz_readers -max_total_time=600
"""

import contextlib
import importlib
import sys
import tempfile
from pathlib import Path

import atheris

KINDS = ("gbnf", "lark", "json_schema", "regex", "choice")
SEEDS = {
    "gbnf": [r'root ::= !<think>* <[1,2-5]> | root "\x41\u00e9" [^\]a-z-]{2,} .'],
    "lark": [
        'start: t{A, u} -> x\n?t{a, f}.2: f{a}~1..3 [a]\nu{b}: b "a".."z" /[^\\d]+/i\n'
        'A: "a"i\n%ignore " "\n%extend A: "b"'
    ],
    "regex": [r"^(?<n>\p{L}|[\w-.]){1,3}?(?i:\u{41}\d)\k<n>$"],
    "choice": ['["a", "\\u00e9"]'],
    "json_schema": [
        '{"$id":"a","$defs":{"a":{"$anchor":"b","items":[true],"additionalItems":{"$ref":"#b"}}},"$ref":"#/$defs/a"}',
        '{"oneOf":[{"required":["a"],"dependencies":{"a":["b"]}},{"not":{"enum":[1,"a"]},"multipleOf":0.5}]}',
        '{"if":{"minimum":1.5},"then":{"const":[2]},"patternProperties":{"^a":{"format":"iri"}},"minProperties":1}',
        '{"propertyNames":{"pattern":"a$"},"contains":{},"nullable":true,"exclusiveMaximum":true,"maximum":1e3}',
    ],
}


def main() -> None:
    with atheris.instrument_imports(include=["modules"]):
        compiler = importlib.import_module("modules.grammar.compiler")
    constraints = importlib.import_module("modules.contracts.constraints")

    def compile_one(data: bytes) -> None:
        kind = constraints.ConstraintKind(KINDS[data[0] % len(KINDS)] if data else KINDS[0])
        with contextlib.suppress(compiler.SourceError):
            compiler.compile_constraint(constraints.Constraint(kind, data[1:].decode(errors="ignore")), True)

    seeds = [(kind, source) for kind, sources in SEEDS.items() for source in sources]
    for path in (Path(__file__).parents[1] / "grammars").iterdir():
        seeds.append((path.suffix[1:].replace("json", "json_schema"), path.read_text(encoding="utf-8")))
    with tempfile.TemporaryDirectory() as corpus:
        for index, (kind, source) in enumerate(seeds):
            Path(corpus, str(index)).write_bytes(bytes([KINDS.index(kind)]) + source.encode())
        atheris.Setup([*sys.argv, corpus], compile_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
