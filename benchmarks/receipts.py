"""How right `extract` is on pictures: the share of right fields on receipts that this script draws.

    .venv/bin/python -m benchmarks.receipts --model MODEL [--receipts 20] [--seed 0] [--keep FOLDER] [-- FLAGS]

It is one run of the command on a folder, with the default prompt and any flags after `--`. A field is right if it
equals what was printed, apart from letter case and spaces. Every field of a failed row is wrong.
"""

import argparse
import json
import random
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFilter, ImageFont

from benchmarks.extraction import SERVER, cpu_seconds
from modules.extraction.journal import Journal

_PAYMENTS = ("cash", "card", "voucher")
FIELDS = {
    "shop": {"type": "string", "maxLength": 60, "description": "The name of the shop"},
    "date": {"type": "string", "maxLength": 30, "description": "The date, as it is printed"},
    "number": {"type": "integer", "description": "The number of the receipt"},
    "total": {"type": "number", "description": "The total amount"},
    "payment": {"enum": _PAYMENTS, "description": "How it was paid"},
}
_NAMES = ("Harbour", "Maple", "Old Mill", "Juniper", "Northgate", "Blue Heron", "Castle Hill", "Okafor's", "Lindqvist")
_TRADES = ("Market", "Bakery", "Grocers", "Stores", "Deli", "Corner Shop")
_STREETS = ("Station Road", "Elm Street", "Quay Lane", "Park Avenue")
_GOODS = ("Rye bread", "Milk 1L", "Coffee beans", "Apples", "Olive oil", "Soap", "Batteries", "Cheddar", "Green tea")
_DATE_FORMATS = ("%Y-%m-%d", "%d/%m/%Y", "%d.%m.%Y", "%d %b %Y", "%b %d, %Y")
_PAPERS = ("#ffffff", "#f6f1e4", "#e9ecef", "#fdf6c9")
_GROUNDS = ("#ffffff", "#6b4f35", "#30343a", "#b9c2c9")
_RULE = "-"


class Line(NamedTuple):
    left: str
    right: str = ""
    scale: float = 1.0
    is_centred: bool = False


def make_receipt(chance: random.Random) -> tuple[list[Line], dict[str, object]]:
    """Its lines and its right answer. It has other amounts and numbers too, as real ones do."""
    shop, number = f"{chance.choice(_NAMES)} {chance.choice(_TRADES)}", chance.randint(1000, 99_999)
    day = (date(2023, 1, 1) + timedelta(chance.randrange(1000))).strftime(chance.choice(_DATE_FORMATS))
    prices = {name: chance.randint(60, 2400) for name in chance.sample(_GOODS, chance.randint(2, 6))}
    subtotal, payment, currency = sum(prices.values()), chance.choice(_PAYMENTS), chance.choice(["", "$"])
    tax = round(subtotal * chance.choice([0, 0.07, 0.2]))
    total = subtotal + tax

    def amount(label: str, cents: int, scale: float = 1.0) -> Line:
        return Line(label, f"{currency}{cents / 100:.2f}", scale)

    head = [Line(shop.upper() if chance.random() < 0.5 else shop, scale=1.35, is_centred=True)]
    head.append(Line(f"{chance.randint(1, 199)} {chance.choice(_STREETS)}", is_centred=True))
    facts = [Line(chance.choice(["Date: ", ""]) + day)]
    facts.insert(chance.randrange(2), Line(f"{chance.choice(['Receipt no.', 'Receipt #', 'Receipt:'])} {number}"))
    sums = [amount(name, cents) for name, cents in prices.items()] + [Line(_RULE)]
    sums += [amount("Subtotal", subtotal), amount("Tax", tax)] * bool(tax)
    sums += [amount(chance.choice(["TOTAL", "Total", "Amount due"]), total, 1.2), Line(f"Paid by {payment}")]
    sums += [amount("Change", -total % 1000)] * (payment == "cash")
    body = [*facts, Line(_RULE), *sums] if chance.random() < 0.7 else [Line(_RULE), *sums, *facts]
    return [*head, *body], {"shop": shop, "date": day, "number": number, "total": total / 100, "payment": payment}


def photograph(lines: list[Line], chance: random.Random) -> Image.Image:
    """The paper lies a little askew on a table, and is a little out of focus."""
    size, grey = chance.randint(20, 26), chance.randint(0, 80)
    width, step = size * chance.randint(19, 22), round(size * chance.uniform(1.35, 1.6))
    paper = Image.new("RGB", (width, step * (len(lines) + 2)), chance.choice(_PAPERS))
    draw, ink = ImageDraw.Draw(paper), (grey, grey, grey)
    for row, line in enumerate(lines):
        font, y = ImageFont.load_default(size * line.scale), step * (row + 1.5)
        if line.left == _RULE:
            draw.line([(size, y), (width - size, y)], ink)
        else:
            x, anchor = (width / 2, "mm") if line.is_centred else (size, "lm")
            draw.text((x, y), line.left, ink, font, anchor)
            draw.text((width - size, y), line.right, ink, font, "rm")
    angle, ground = chance.uniform(-4, 4), chance.choice(_GROUNDS)
    askew = paper.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor=ground)
    return askew.filter(ImageFilter.GaussianBlur(chance.uniform(0, 0.8)))


def draw_receipts(folder: Path, count: int, seed: int) -> dict[str, dict[str, object]]:
    """Returns the right answers by file name."""
    folder.mkdir(parents=True, exist_ok=True)
    answers, chance = {}, random.Random(seed)
    for number in range(1, count + 1):
        name = f"{number}.{chance.choice(['jpg', 'png', 'webp'])}"
        lines, answers[name] = make_receipt(chance)
        photograph(lines, chance).save(folder / name)
    return answers


def is_right(given: object, printed: object) -> bool:
    if isinstance(given, str) and isinstance(printed, str):
        return "".join(given.casefold().split()) == "".join(printed.casefold().split())
    return given == printed


def report(journal: Journal, answers: dict[str, dict[str, object]]) -> None:
    records = {record["input"]["file"]: record for record in journal.records()}
    num_right = dict.fromkeys(FIELDS, 0)
    for name, answer in answers.items():
        for field, printed in answer.items():
            given = (records[name]["output"] or {}).get(field)
            num_right[field] += is_right(given, printed)
            if not is_right(given, printed):
                print(f"{name}, {field}: {given!r} for {printed!r}", file=sys.stderr)
    print("| Field | Right | Share |\n|---|--:|--:|")
    for field, count in num_right.items():
        print(f"| {field} | {count} of {len(answers)} | {count / len(answers):.0%} |")
    count, num_fields = sum(num_right.values()), len(answers) * len(FIELDS)
    print(f"| All | {count} of {num_fields} | {count / num_fields:.0%} |")
    print(f"\nFailed rows: {sum(bool(record['error']) for record in records.values())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--receipts", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="A folder for the pictures and the records.")
    flags, more = parser.parse_known_args()
    with TemporaryDirectory() as temporary:
        folder = flags.keep or Path(temporary)
        pictures, schema, out = (
            folder / f"receipts-{flags.seed}-{flags.receipts}",
            folder / "schema.json",
            folder / "out.jsonl",
        )
        answers = draw_receipts(pictures, flags.receipts, flags.seed)
        schema.write_text(json.dumps({"type": "object", "properties": FIELDS, "required": list(FIELDS)}))
        command = [sys.executable, SERVER, "extract", pictures, "--schema", schema, "--out", out, "--restart"]
        command += ["--model", flags.model, "--user-data-dir", temporary, *(flag for flag in more if flag != "--")]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        report(Journal(out), answers)
        print(f"CPU seconds, with the load: {cpu_seconds():.0f}")


if __name__ == "__main__":
    main()
