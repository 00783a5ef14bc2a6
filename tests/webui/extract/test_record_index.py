from modules.extraction.journal import Journal
from modules.webui.extract.marks import EXCERPT_CHARACTERS, excerpt
from modules.webui.extract.record_index import RecordIndex, State

FAILURE = {"code": "incomplete", "message": "Cut off.", "place": "row 2"}


def record(text, confidence=None):
    if confidence is None:
        return {"input": {"text": text}, "output": None, "error": FAILURE}
    fields = {"": {"confidence": confidence, "span": None}}
    return {"input": {"text": text}, "output": text, "error": None, "fields": fields}


def append(journal, *records):
    journal.path.touch()
    with journal.appending(journal.path.stat().st_size) as add:
        for each in records:
            add(each)


def test_a_listing_keeps_its_order_while_records_come_and_are_retried(tmp_path):
    append(journal := Journal(tmp_path / "results.jsonl"), record("a", 0.9), record("b"), record("c", 0.1))
    (index := RecordIndex(journal, tmp_path, None)).refresh()
    listing, failed = index.listing("all", "doubt"), index.listing("failed", "input")
    append(journal, record("d", 0.01), record("e"))
    with journal.replacing() as replace:
        replace(1, record("b", 0.95))
    for change in (tuple, journal.repair):
        change()
        index.refresh()
        assert index.extend(listing)
        assert index.extend(failed)
        assert (listing.positions.tolist(), failed.positions.tolist()) == ([1, 2, 0, 3, 4], [1, 4])
        assert (index.state(1), index.record(1)["output"], index.record(2)["output"]) == (State.PLAIN, "b", "c")
        assert index.listing("all", "doubt").positions.tolist() == [4, 3, 2, 0, 1]
        assert index.counts() == {"all": 5, "open": 5, "doubtful": 2, "failed": 1, "reviewed": 0}

    journal.clear()  # The same file, with other records.
    append(journal, *(record(text, 0.7) for text in "uvwxyz0123"))
    index.refresh()
    assert (len(index), index.record(0)["output"], index.extend(listing)) == (10, "u", False)


def test_overlapping_values_are_cut_into_pieces():
    spans = {"/place": [3, 16], "/city": [3, 11], "/tail": [7, 19]}
    fields = {pointer: {"confidence": 1, "span": span, "column": "text"} for pointer, span in spans.items()}
    fields["/other"] = {"confidence": 1, "span": [0, 2], "column": "title"}
    assert [piece[:3] for piece in excerpt("text", "In New York City now", fields, 0, ()).pieces] == [
        ("In ", [], []),
        ("New ", ["/city", "/place"], []),
        ("York", ["/city", "/tail", "/place"], ["/city"]),
        (" City", ["/tail", "/place"], ["/place"]),
        (" no", ["/tail"], ["/tail"]),
        ("w", [], []),
    ]


def test_a_long_text_is_shown_around_a_value():
    text = "x" * 500_000 + "Ghent" + "y" * 500_000
    fields = {"/city": {"confidence": 1, "span": [500_000, 500_005], "column": "text"}}
    shown = excerpt("text", text, fields, 500_000, [0, 1000, 500_000, 900_000])
    assert [(piece.page, piece.text[0]) for piece in shown.pieces] == [(2, "x"), (3, "G"), (None, "y")]
    assert "".join(piece.text for piece in shown.pieces) == text[shown.start : shown.start + EXCERPT_CHARACTERS]
    assert [piece.text for piece in shown.pieces if piece.covering] == ["Ghent"]
