"""Pictures in the engine, on a scripted model that says which ones it was given."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from modules.contracts.errors import ErrorCode
from modules.contracts.generation import Scoring
from modules.contracts.loader import LoadPlan, LoadSettings
from modules.contracts.pictures import Picture
from modules.conversation.chat import Chat
from modules.conversation.result import collect
from modules.engine.prompt_pictures import MAX_ENCODED_BYTES, PlacedPicture, find_again
from modules.engine.supervisor import Supervisor, SupervisorSettings
from tests.support.local_engine import LocalEngine, Outcome, request
from tests.support.reciting_engine import open_generator
from tests.support.scripted_loader import PICTURE_TOKENS, SPEC, ScriptedLoader, script, write_scripted_model

CAT, DOG, WIDE = Picture(b"cat", 8, 8), Picture(b"dog", 8, 8), Picture(b"wide", 64, 48)
NAME_THEM = script("$digests")


def engine_in(folder, num_slots=2, context_length=1024, **config):
    model = write_scripted_model(folder / "model", **{"sees": True} | config)
    return LocalEngine(ScriptedLoader(model, LoadSettings(context_length, num_slots)))


def asking(*parts, **options):
    pictures = tuple(part for part in parts if isinstance(part, Picture))
    text = "".join(getattr(part, "mark", part) for part in parts)
    return replace(request(text, **{"max_tokens": 200} | options), pictures=pictures)


def ask(engine, *parts, **options):
    return engine.run_together([asking(*parts, **options)])[0]


def encoded(folder):
    log = folder / "model/encoded.log"
    return log.read_text().split() if log.exists() else []


def record_items(engine):
    items, forward = [], engine.loader.forward
    engine.loader.forward = lambda batch: items.extend(batch) or forward(batch)
    return items


def test_two_pictures_of_one_size_never_share_a_cache_and_the_same_one_does(tmp_path):
    engine, start = engine_in(tmp_path, num_slots=1), NAME_THEM[:-1] + " "
    first, other, again = (ask(engine, start, picture, " \n") for picture in (CAT, DOG, DOG))
    assert [first.text, other.text, again.text] == [CAT.digest, DOG.digest, DOG.digest]
    assert again.finished.usage.num_prompt_tokens == len(start) + PICTURE_TOKENS + 2
    assert other.finished.usage.num_cached_tokens == len(start)
    assert again.finished.usage.num_cached_tokens == len(start) + PICTURE_TOKENS + 1


def test_the_ids_of_a_pictures_tokens_do_not_reach_its_cache(tmp_path):
    engine = engine_in(tmp_path, num_slots=1)
    ask(engine, CAT, NAME_THEM)
    tokens = engine.admission.tokenize_with_pictures(CAT.mark + NAME_THEM, [CAT], "", lambda: None)
    engine.loader.logits = lambda _, logits=engine.loader.logits: logits([])
    assert engine.run(tuple(tokens)).finished.usage.num_cached_tokens == 0


def test_a_picture_is_encoded_once_for_each_user_even_if_its_cache_is_evicted(tmp_path):
    engine = engine_in(tmp_path, num_slots=1)
    together = engine.run_together([asking(CAT, NAME_THEM), asking(CAT, CAT, NAME_THEM), request(script("text"))])
    assert [each.text for each in together] == [CAT.digest, f"{CAT.digest},{CAT.digest}", "text"]
    later = ask(engine, CAT, DOG, NAME_THEM)
    assert (later.text, later.finished.usage.num_cached_tokens) == (f"{CAT.digest},{DOG.digest}", 0)
    assert encoded(tmp_path) == [CAT.digest, DOG.digest]
    assert ask(engine, CAT, NAME_THEM, user="another").finished.usage.num_cached_tokens == 0
    assert encoded(tmp_path) == [CAT.digest, DOG.digest, CAT.digest]


def test_a_preempted_request_does_not_encode_again(tmp_path):
    engine = engine_in(tmp_path, context_length=160)  # Both prompts fit in the cache, but not with their replies.
    items = record_items(engine)
    replies = engine.run_together([asking(picture, NAME_THEM, max_tokens=70) for picture in (CAT, DOG)])
    assert [each.text for each in replies] == [CAT.digest, DOG.digest]
    assert sum(bool(item.pictures) for item in items) == 3
    assert encoded(tmp_path) == [CAT.digest, DOG.digest]


def test_encodings_too_large_to_keep_are_still_read_and_a_cached_prefix_needs_none(tmp_path):
    engine = engine_in(tmp_path, encoding_bytes=MAX_ENCODED_BYTES + 1)
    assert ask(engine, CAT, DOG, NAME_THEM).text == f"{CAT.digest},{DOG.digest}"
    assert ask(engine, CAT, DOG, NAME_THEM).text == f"{CAT.digest},{DOG.digest}"
    assert len(encoded(tmp_path)) == 2
    assert ask(engine, DOG, NAME_THEM).text == DOG.digest
    assert len(encoded(tmp_path)) == 3


@pytest.mark.parametrize(("indivisible", "widest"), [(True, PICTURE_TOKENS), (False, 5)])
def test_a_chunk_ends_inside_a_picture_only_where_that_is_allowed(tmp_path, indivisible, widest):
    engine = engine_in(tmp_path, batch_tokens=5, indivisible=indivisible)
    items = record_items(engine)
    assert ask(engine, '{"say": ', WIDE, '"$sizes"', CAT, "}\n").text == "64x48,8x8"
    assert max(len(item.tokens) for item in items) == widest


def test_a_rewind_that_stops_inside_an_indivisible_picture_goes_on_to_its_start(tmp_path):
    engine = engine_in(tmp_path, num_slots=1)
    rewind = engine.loader.rewind
    engine.loader.rewind = lambda slot, num_tokens: rewind(slot, min(num_tokens, 10))
    engine = LocalEngine(engine.loader)
    for _ in range(2):
        reply = ask(engine, "{", CAT, NAME_THEM[1:])
    assert (reply.text, reply.finished.usage.num_cached_tokens) == (CAT.digest, 1)


def test_an_indivisible_picture_that_exhausts_the_memory_fails_alone(tmp_path):
    engine = engine_in(tmp_path, most_batch_tokens=PICTURE_TOKENS - 1)
    with_picture, plain = engine.run_together([asking(CAT, NAME_THEM), request(script("fine"))])
    assert (with_picture.ending, plain.text) == (ErrorCode.OUT_OF_MEMORY, "fine")


def test_other_replies_go_on_during_an_encoding_which_ends_with_its_request(tmp_path):
    engine = engine_in(tmp_path, encoder_steps=10**6)
    engine.outcomes = {0: Outcome(), 1: Outcome()}
    for job_id, each in enumerate([asking(CAT, NAME_THEM), request(script("meanwhile"))]):
        engine.loop.add(job_id, engine.admission.admit(each))
    for _ in range(12):
        engine.loop.step()
    assert (engine.outcomes[0].text, engine.outcomes[1].text) == ("", "meanwhile")
    engine.loop.drop(0)
    engine.loader.config["encoder_steps"] = 1
    assert ask(engine, DOG, NAME_THEM).text == DOG.digest
    assert encoded(tmp_path) == [DOG.digest]


def test_a_request_that_shares_the_text_before_a_picture_does_not_wait_for_its_encoding(tmp_path):
    loader = engine_in(tmp_path, encoder_steps=10**6).loader
    loader.capacity = replace(loader.capacity, rewinds_anywhere=True)
    loader.copy_prefix = lambda source, target, count: loader.slots[target].extend(loader.slots[source][:count])
    engine, start = LocalEngine(loader), script("shared")[:-1]
    engine.outcomes = {0: Outcome(), 1: Outcome()}
    for job_id, each in enumerate([asking(start, CAT, "\n"), request(f"{start}\n", drafts=False)]):
        engine.loop.add(job_id, engine.admission.admit(each))
        for _ in range(12):
            engine.loop.step()
    assert (engine.outcomes[1].text, engine.outcomes[1].finished.usage.num_cached_tokens) == ("shared", len(start))


@pytest.mark.parametrize(("fault", "code"), [("type_error", "generation_failed"), ("memory", "out_of_memory")])
def test_an_encoders_failure_reaches_only_its_own_request(tmp_path, fault, code):
    engine = engine_in(tmp_path, encoder_fault=fault)
    engine.run(script("leaves a cache behind"))
    with_picture, plain = engine.run_together([asking(CAT, NAME_THEM), request(script("fine"))])
    assert (with_picture.ending, plain.text) == (code, "fine")


def test_what_cannot_be_done_with_a_picture_is_refused_before_it_is_encoded(tmp_path):
    engine = engine_in(tmp_path, context_length=256)
    assert ask(engine, *[CAT] * 17, NAME_THEM).ending is ErrorCode.CONTEXT_LENGTH_EXCEEDED
    assert "Put some text after it" in ask(engine, NAME_THEM, CAT).error.message
    assert ask(engine, CAT, NAME_THEM, scoring=Scoring(with_prompt=True)).ending is ErrorCode.UNSUPPORTED
    assert not encoded(tmp_path)
    blind = engine_in(tmp_path / "blind", sees=False, why_blind="Install spectacles.")
    assert ask(blind, CAT, NAME_THEM).error.message == "This model cannot see pictures. Install spectacles."


def test_pictures_are_found_again_among_tokens_that_an_extension_has_moved(tmp_path):
    layout = engine_in(tmp_path).loader.prepare_picture(CAT)[0]
    placed = [PlacedPicture(CAT, layout, 0), PlacedPicture(DOG, layout, PICTURE_TOKENS)]
    moved = find_again(placed, [1, 2, *layout.tokens, 3, *layout.tokens, 4])
    assert [(each.picture, each.start) for each in moved] == [(CAT, 2), (DOG, PICTURE_TOKENS + 3)]
    assert find_again(placed, [*layout.tokens, *layout.tokens[1:]]) is None


@pytest.mark.anyio
@pytest.mark.slow
async def test_through_a_worker_a_slow_encoder_is_no_stall_and_old_pictures_are_dropped_to_fit(tmp_path):
    template = "{% for m in messages[:-1] %}{{ m.content }}{% endfor %}{{ messages[-1].content | trim }}\n\n"
    model = write_scripted_model(tmp_path / "model", sees=True, template=template, encoder_seconds=1.6)
    plan = LoadPlan(SPEC, model, LoadSettings(context_length=64))
    turns = [("user", CAT.mark * 3), ("assistant", "Cats."), ("user", WIDE.mark + script("$sizes"))]
    chat = Chat([{"role": role, "content": text} for role, text in turns], may_drop_turns=True, pictures=[CAT, WIDE])
    async with aclosing(Supervisor(plan, SupervisorSettings(1))) as engine, open_generator() as generator:
        assert (await engine.describe()).sees
        settings = request("", max_tokens=10).settings
        result = await collect(generator.generate(lambda: asyncio.sleep(0, engine), chat, settings, None))
        assert (result.text, result.finished.num_dropped_messages) == ("64x48", 2)
        assert len(await engine.tokenize(f"a{CAT.mark}", pictures=[CAT])) == 1 + PICTURE_TOKENS
    assert encoded(tmp_path) == [WIDE.digest]
