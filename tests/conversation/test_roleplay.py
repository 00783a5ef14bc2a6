from dataclasses import replace

import pytest

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat
from modules.conversation.chat import Chat
from modules.conversation.prompt import render_prompt, without_oldest_turns
from modules.conversation.roleplay import fill_placeholders, greetings, persona_for
from modules.store.cards import read_card
from modules.store.character import Character, Lorebook, UserPersona
from modules.store.profiles import CharacterLibrary
from tests.support.cards import png_card
from tests.support.server import text_of

ZOE = read_card("Z.png", png_card())
BO = UserPersona("Bo", "{{User}} is a sailor.")
FORMAT = ChatFormat("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def chat_with(character, messages, is_instructed=False, **more):
    return Chat(messages, persona=persona_for(character, BO, messages, is_instructed), **more)


def prompt(chat):
    return render_prompt(FORMAT, chat).text


def test_every_part_of_a_card_reaches_the_prompt():
    assert prompt(chat_with(ZOE, said("Is the lamp lit?"))) == (
        "Play Zoë.\n\nZoë keeps a lighthouse.\nShe lives alone.\nZoë's personality: dry\nScenario: A storm.\n\n"
        "The lamp burns whale oil.\n\nBo is a sailor.\n\nExample conversation:\nBo: Cold?\nZoë: Always.\n\n"
        "The real conversation begins here.\n\nBo: Is the lamp lit?\n\nBe brief.\n\nZoë:"
    )
    assert (greetings(ZOE, BO), greetings(None, None)) == (["Come in, Bo.", "Shut the door."], [])


def test_placeholders():
    text = r"{{CHAR}} <bot> <Char> {{ user }} <USER>{{// note}}{{original}} {{roll:d1}} {{random:a\,b}} {{other}}"
    assert fill_placeholders(text, r"\1", "Z") == r"Z Z Z \1 \1 1 a,b {{other}}"
    assert len({fill_placeholders("{{pick::a::b::c}}", "", "") for _ in range(20)}) == 1


@pytest.mark.parametrize("is_instructed", [False, True])
@pytest.mark.parametrize(
    ("texts", "continues", "cue"),
    [
        (("Hi", "Yes?", ""), True, "Bo:"),
        (("Hi", "Yes?", "I"), True, "Bo: I"),
        (("",), True, "Bo:"),
        (("Hi", ""), True, "Zoë:"),
        (("Hi", " Well, "), True, "Zoë: Well, "),
        ((), False, "Zoë:"),
    ],
)
def test_the_prompt_ends_with_the_speakers_name(texts, continues, cue, is_instructed):
    text = prompt(chat_with(ZOE, said(*texts), is_instructed, continues=continues))
    assert text.endswith(f"[assistant]{cue}" if is_instructed else f"\n{cue}")
    assert (f"next message of {cue.split(':')[0]}," in text, "Be brief" in text) == (is_instructed, "Zoë" in cue)


def test_dropping_old_turns_keeps_the_character():
    chat = chat_with(ZOE, [{"role": "system", "content": "Rhyme."}, *said("first", "a", "the lamp", "b", "last")])
    while shorter := without_oldest_turns(chat):
        chat = shorter
    text = prompt(chat)
    assert [part in text for part in ("lighthouse", "whale oil", "Rhyme.", "Bo: last", "first")] == [True] * 4 + [False]


def lore(entries, *texts, **book):
    character = Character("Z", "|", lorebook=Lorebook(entries=entries, **book))
    chat = chat_with(character, said(*texts))
    return "".join(prompt(replace(chat, messages=[])).partition("Bo is")[0].split())


@pytest.mark.parametrize(
    ("entry", "is_called"),
    [
        ({"keys": ["dog", "CAT"]}, True),
        ({"keys": ["ats", " "]}, False),
        ({"keys": ["灯台"]}, True),
        ({"keys": ["{{user}}"]}, True),
        ({"keys": ["cat"], "extensions": {"match_whole_words": True}}, False),
        ({"keys": ["CAT"], "case_sensitive": True}, False),
        ({"keys": ["cat"], "constant": True, "enabled": False}, False),
        ({"constant": True, "use_regex": True}, True),
        ({"keys": ["cat"], "selective": True}, True),
        ({"keys": ["cat"], "secondary_keys": ["dog"]}, True),
        ({"keys": ["cat"], "selective": True, "secondary_keys": ["dog"]}, False),
        ({"keys": ["cat"], "selective": True, "secondary_keys": ["dog", "feeds"]}, True),
        ({"keys": ["cat"], "selective": True, "secondary_keys": ["feeds"], "extensions": {"selectiveLogic": 2}}, False),
        ({"keys": ["/C.TS?/i"]}, True),
        ({"key": ["cat"], "disable": True}, False),
        ({"key": ["cat"], "disable": "true", "constant": True}, False),
        ({"key": ["cat"], "disable": False, "matchWholeWords": None, "useProbability": True, "probability": 100}, True),
        ({"key": ["cat"], "useProbability": True, "probability": 0}, False),
        ({"key": ["cat"], "matchWholeWords": True}, False),
        ({"key": ["cat"], "selective": True, "keysecondary": ["feeds"], "selectiveLogic": 2}, False),
        ({"key": ["cat"], "selective": True, "keysecondary": ["feeds"], "selectiveLogic": "2"}, False),
        ({"keys": ["cat"], "content": "@@dont_activate\nX"}, False),
        ({"keys": ["dog"], "content": "@@activate\nX"}, True),
        ({"keys": ["/(/", "c.t"], "use_regex": True}, False),
    ],
)
def test_which_lore_is_called_for(entry, is_called):
    assert lore([{"content": "@@depth 4\nX", **entry}], "Bo feeds the cats あの灯台で") == "|" + "X" * is_called


@pytest.mark.parametrize(
    ("key", "text", "is_called"),
    [
        *(("Nova", text, True) for text in ("我想见Nova", "NovaとBo", "Nova를", "ไปหาNovaกัน", "وNova")),
        ("Nova", "\uff2e\uff4f\uff56\uff41", True),
        ("Nova", "我想见Casanova", False),
        ("Nova", "我想见Novak", False),
        ("Zoë", "Zoe\u0308です", True),
        ("кот", "скот", False),
        ("Bo's", "Bo\u2019s", True),
        (r"/\bNova\b/", "我想见Nova吗", True),
        (r"/\bкот\b/i", "мой Кот", True),
        (r"/\bNova\b/", "Novak", False),
    ],
)
def test_a_word_ends_where_its_script_does(key, text, is_called):
    entry = {"keys": [key], "content": "X", "extensions": {"match_whole_words": True}}
    assert lore([entry], text) == "|" + "X" * is_called


def test_the_order_depth_budget_and_recursion_of_lore():
    entries = [
        {"keys": ["a"], "content": "late", "insertion_order": 9, "priority": 1},
        {"keys": ["a"], "content": "soon", "insertion_order": 2},
        {"keys": ["b"], "content": "head", "position": "before_char"},
        {"keys": ["head"], "content": "more", "insertion_order": 50},
    ]
    assert lore(entries, "a", "b") == "head|soonlate"
    assert lore(entries, "a", "b", scan_depth=1) == "head|"
    assert lore(entries, "a", "b", scan_depth=0) == "|"
    assert lore(entries, "a", "b", token_budget=2) == "head|soon"
    assert lore(entries, "b", recursive_scanning=True) == "head|more"
    assert lore([entries[2] | {"preventRecursion": True}, entries[3]], "b", recursive_scanning=True) == "head|"
    assert lore([entries[2], entries[3] | {"excludeRecursion": True}], "b", recursive_scanning=True) == "head|"


def test_a_runaway_key_is_named():
    with pytest.raises(GramaryeError, match=r"key /\(a.*takes too long"):
        lore([{"keys": ["/(a|aa)+$/"], "content": "X"}], "a" * 60 + "!")


@pytest.mark.parametrize("mode", ["chat", "chat-instruct"])
def test_a_real_model_answers_from_the_lorebook(gguf_server, mode):
    library = CharacterLibrary(gguf_server.data / "characters")
    name = library.import_card("card.png", png_card())
    try:
        messages = said("What does it burn?", "The lamp burns")
        reply = gguf_server.chat("", messages=messages, continue_=True, mode=mode, character=name, max_tokens=3)
    finally:
        library.remove(name)
    assert "whale" in text_of(reply).lower()
