"""Vision models give what transformers' own processor and `generate` give."""

import functools
from dataclasses import dataclass, replace

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText
from transformers.utils import is_torchvision_available

from loaders import pausing
from loaders.transformers import vision
from loaders.transformers.picture_processor import open_processor
from modules.contracts.errors import ErrorCode
from modules.contracts.generation import Scoring
from tests.support.back_ends import open_loader
from tests.support.checkpoints import engine_with_chunks, plain_model
from tests.support.local_engine import LocalEngine, request
from tests.support.tiny_models import edit_json
from tests.support.vision_models import (
    VISION_FAMILIES,
    as_picture,
    chat_of,
    chat_request,
    noise,
    plain_inputs,
    plain_reply,
    write_vision_model,
)

NUM_NEW = 6
CHUNK = 23  # Pictures are cut by chunks, or are longer than one.
WIDE, OTHER, TALL = noise(32, 16, 0), noise(32, 16, 1), noise(12, 28, 2)


@dataclass
class Family:
    folder: object
    engine: object
    model: object
    processor: object

    def expected(self, chat):
        return plain_reply(self.model, plain_inputs(self.processor, chat), NUM_NEW, self.engine.loader.vocabulary)

    def replies(self, *chats, **options):
        options = {"max_tokens": NUM_NEW, "ban_eos_token": True} | options
        return self.engine.run_together([chat_request(self.engine.loader, chat, **options) for chat in chats])


@pytest.fixture(scope="module")
def family_named(tmp_path_factory):
    @functools.cache
    def load(name):
        folder = write_vision_model(tmp_path_factory.mktemp("vision"), VISION_FAMILIES[name])
        loader = open_loader("transformers", folder)
        assert loader.sees, loader.why_blind
        model = plain_model(folder, VISION_FAMILIES[name].layout)
        return Family(folder, engine_with_chunks(loader, CHUNK), model, open_processor(folder))

    return load


def logprobs_of(reply):
    return pytest.approx([score.token.logprob for score in reply.scores], abs=2e-4)


def count_encodings(loader, monkeypatch):
    calls, encode = [], loader.encode_picture
    monkeypatch.setattr(loader, "encode_picture", lambda prepared: calls.append(1) or encode(prepared))
    return calls


@pytest.mark.parametrize("name", VISION_FAMILIES)
@pytest.mark.slow
def test_alone_batched_and_in_a_second_turn(family_named, name, monkeypatch):
    family = family_named(name)
    encodings = count_encodings(family.engine.loader, monkeypatch)
    first = ["Look:\n", WIDE, "\nwhat is it?"]
    chats = [
        chat_of(first),
        chat_of(["Look:\n", OTHER, *first[2:]]),
        chat_of([TALL, OTHER, "and", TALL]),
        chat_of(["Hi"]),
    ]
    expected = list(map(family.expected, chats))
    assert expected[0][1] != pytest.approx(expected[1][1], abs=0.01)  # Or the picture would not matter.

    [alone] = family.replies(chats[0])
    assert alone.tokens == expected[0][0]
    assert alone.finished.usage.num_prompt_tokens == plain_inputs(family.processor, chats[0])["input_ids"].shape[1]
    for reply, (tokens, logprobs) in zip(family.replies(*chats, scoring=Scoring()), expected, strict=True):
        assert (reply.tokens, logprobs_of(reply)) == (tokens, logprobs)

    second_turn = chat_of(first, ["A fox."], ["And ", TALL, "?"])
    [reply] = family.replies(second_turn, scoring=Scoring())
    assert (reply.tokens, logprobs_of(reply)) == family.expected(second_turn)
    assert reply.finished.usage.num_cached_tokens >= alone.finished.usage.num_prompt_tokens - 16
    assert len(encodings) == 3


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma-3"])
def test_a_placeholder_in_a_users_text_or_a_raw_prompt_is_no_picture(family_named, name):
    family, spelled = family_named(name), VISION_FAMILIES[name]
    loader, picture_id = family.engine.loader, family.model.config.image_token_id
    placeholder = loader.chat_format.picture_placeholder
    state = family.engine.admission.admit(chat_request(loader, chat_of([f"Is {placeholder} a tag?"])))
    assert placeholder.encode() in loader.vocabulary.spell(state.tokens)

    raw = request((1, picture_id, picture_id, 50), max_tokens=NUM_NEW, ban_eos_token=True, user="raw")
    [alone], plain = family.engine.run_together([raw]), chat_of([WIDE, "Beside a raw prompt"])
    odd = chat_of([spelled.tokens["image_token"], WIDE, placeholder])
    asked = [chat_request(loader, chat, max_tokens=NUM_NEW, ban_eos_token=True) for chat in (plain, odd)]
    beside = family.engine.run_together([replace(raw, settings=replace(raw.settings, user="other")), *asked])
    assert [reply.tokens for reply in beside[:2]] == [alone.tokens, family.expected(plain)[0]]
    assert beside[2].ending == ("length", None)


def test_a_grammar_guidance_and_drafts_work_after_a_picture_with_several_axes(family_named):
    family, chat = family_named("qwen3-vl"), chat_of([WIDE, "abab abab abab"])
    options = {"grammar": 'root::= "Total: " ("abab " | "c"){12}', "max_tokens": 90, "ban_eos_token": False}
    family.engine.loop._costs.seconds = lambda _: 1.0  # Every draft is worth its cost.
    [drafted], [plain] = (family.replies(chat, drafts=drafts, **options) for drafts in (True, False))
    assert (drafted.ending, drafted.text) == (("stop", "complete"), plain.text)
    assert drafted.finished.usage.num_accepted_draft_tokens + drafted.finished.usage.num_rejected_draft_tokens > 0
    [guided] = family.replies(chat, guidance_scale=1.0001, negative_prompt="No")
    assert guided.tokens == family.expected(chat)[0]


def test_an_encoder_pauses_between_its_modules_and_can_be_abandoned(family_named, monkeypatch):
    loader = family_named("llava").engine.loader
    monkeypatch.setattr(pausing, "_STEP_SECONDS", 0)
    prepared = loader.prepare_picture(TALL)[1].value
    assert len(list(loader.encode_picture(prepared))) > 20
    steps = loader.encode_picture(prepared)
    next(steps)
    steps.close()
    assert not any(module._forward_pre_hooks for module in loader._model.modules())
    chat = chat_of([noise(20, 20, 7), "With pauses"])
    assert family_named("llava").replies(chat, chat_of(["Hi"]))[0].tokens == family_named("llava").expected(chat)[0]


@pytest.mark.parametrize(("name", "size"), [("idefics3", 16), ("qwen2-vl", 16)])
def test_max_picture_size_lowers_the_tokens(family_named, name, size):
    family = family_named(name)
    bounded = open_loader("transformers", family.folder, options={"max_picture_size": size})
    assert 2 * len(bounded.prepare_picture(WIDE)[0].tokens) < len(family.engine.loader.prepare_picture(WIDE)[0].tokens)


@pytest.mark.parametrize("name", ["qwen2-vl", "idefics3", "mistral-3", "gemma-4"])
def test_a_picture_of_an_odd_shape_is_read_or_refused_with_its_size(family_named, name):
    pictures = [noise(1, 1, 0), noise(3, 1, 0), noise(900, 2, 0)]
    replies = family_named(name).replies(*(chat_of([picture, "?"]) for picture in pictures), max_tokens=1)
    for picture, reply in zip(pictures, replies, strict=True):
        assert reply.finished or f"{picture.width} by {picture.height} pixels" in reply.error.message


def refusal_by(folder):
    engine = LocalEngine(open_loader("transformers", folder))
    assert not engine.loader.sees
    assert engine.run("Hi", max_tokens=2, ban_eos_token=True).ending == ("length", None)
    [reply] = engine.run_together([replace(request(f"{WIDE.mark}?"), pictures=(WIDE,))])
    assert reply.ending is ErrorCode.UNSUPPORTED
    return reply.error.message


def test_a_model_whose_processor_needs_torchvision_writes_text_and_says_what_to_install(tmp_path):
    if is_torchvision_available():
        pytest.skip("torchvision is installed")
    folder = write_vision_model(tmp_path, VISION_FAMILIES["llava"])
    edit_json(folder / "processor_config.json", image_processor={"image_processor_type": "Llama4ImageProcessor"})
    assert "Install the torchvision" in refusal_by(folder)


def test_a_fine_tune_without_its_tower_still_writes_text(tmp_path):
    path = write_vision_model(tmp_path, VISION_FAMILIES["qwen3.5"]) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "visual" not in name}, path)
    assert "load a vision model" in refusal_by(tmp_path)


def test_a_model_that_would_be_run_wrongly_is_refused_by_name(family_named, monkeypatch):
    folder, original = family_named("gemma-3").folder, vision.Vision._span
    monkeypatch.setattr(vision.Vision, "_span", lambda *given: replace(original(*given), is_indivisible=False))
    assert "cannot show pictures to Gemma3ForConditionalGeneration" in refusal_by(folder)


def test_smolvlm_reads_a_word_as_it_does_in_transformers(smolvlm_folder):
    image = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(image).text((60, 70), "TIGER", "black", ImageFont.load_default(110))
    chat = chat_of([as_picture(image), "What word is this?"])
    loader = open_loader("transformers", smolvlm_folder, options={"max_picture_size": 512})
    engine = LocalEngine(loader)
    asked = [chat_request(loader, each, max_tokens=4, ban_eos_token=True) for each in (chat, chat_of(["Hello"]))]
    reply = engine.run_together(asked)[0]
    inputs = plain_inputs(open_processor(smolvlm_folder), chat, size={"longest_edge": 512})
    model = AutoModelForImageTextToText.from_pretrained(smolvlm_folder, dtype=torch.float32)
    assert reply.tokens == plain_reply(model, inputs, 4, loader.vocabulary)[0]
    assert "tiger" in reply.text.lower()
