"""The flags of the extract subcommand."""

import argparse

from modules.cli.flag_types import path, within
from modules.contracts.constraints import ConstraintKind
from modules.tables.table import MAX_HEADER_ROWS, QUOTES


def add_extract_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=path, help="A CSV, TSV, XLSX, XLS, ODS, JSON or JSON Lines file, or a folder of text files.")
    add("--model", default=argparse.SUPPRESS, help="As for the server; by default, the one that it loaded last.")
    add("--prompt", required=True, help='With columns in braces: "Sum up: {text}". A folder has {file} and {text}.')
    add("--system", default="", help="A system message for every row.")
    constraint = parser.add_mutually_exclusive_group(required=True)
    constraint.add_argument("--schema", metavar="FILE", type=path, help="A JSON Schema for each record.")
    constraint.add_argument("--grammar", metavar="FILE", type=path, help="GBNF, Lark, a regex or a list of choices.")
    add("--format", choices=[kind.value for kind in ConstraintKind], help="Of --grammar; by default it is detected.")
    add("--out", metavar="FILE", type=path, required=True, help="A .jsonl, .csv, .tsv or .xlsx file.")
    add("--limit", metavar="N", type=within(1, 10**12), help="Stop after the first N rows; a later run goes on.")
    add("--restart", action="store_true", help="Replace what is in --out, instead of going on from it.")
    add("--preset", default="Greedy", help="The samplers (default Greedy).")
    add("--max-tokens", metavar="N", type=within(1, 2**24), default=1024, help="For each row (default 1024).")
    add("--finish-in-budget", action="store_true", help="Close a record early rather than fail at --max-tokens.")
    reading = parser.add_argument_group("reading the input (by default each is found out)")
    reading.add_argument("--encoding", help="Such as utf-8, cp1252 or shift_jis.")
    reading.add_argument("--delimiter", help="One character, or tab.")
    reading.add_argument("--quotes", choices=QUOTES, help="How a CSV file writes quotation marks.")
    reading.add_argument("--sheet", help="The name of a workbook's sheet.")
    reading.add_argument("--header-row", metavar="N", type=within(1, 10**6), help="Where the columns' names are.")
    reading.add_argument("--header-rows", metavar="N", type=within(1, MAX_HEADER_ROWS), help="How many rows they take.")
    reading.add_argument("--no-header", action="store_true", help="The columns are {column 1}, {column 2} and so on.")
