import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from modules.store.cards import read_card
from modules.store.character import Character, UserPersona
from modules.store.profiles import CharacterLibrary, PersonaLibrary
from tests.support.browser import choose, click, downloaded, open_tab, upload, wait_until_ready
from tests.support.cards import picture, png_card
from tests.support.chat_page import ChatPage

HOSTILE = "<img src=x> ${1+1} {{a}} #?"


@pytest.fixture
def library(scripted_server):
    return CharacterLibrary(scripted_server.data / "characters")


def field(page, label):
    return page.locator("#profile").get_by_role("textbox", name=label, exact=True)


def save(page):
    click(page, "Save")
    expect(page.locator("#profile-bar").get_by_text("Saved", exact=True)).to_be_visible()


def expect_picture(scope, width):
    expect(scope.locator(".face img")).to_have_js_property("naturalWidth", width)


def test_a_card_is_imported_edited_exported_and_played(visit, scripted_server, library):
    page = visit(scripted_server, "Characters")
    files = {"card.PNG": png_card(), "old.yaml": "name: Zoë".encode("utf-16")[:-1], "b.yml": b"name: Bo"}
    page.locator("[data-action=import][data-kind=characters]").set_input_files(
        [{"name": name, "mimeType": "text/plain", "buffer": data} for name, data in files.items()]
    )
    expect(page.locator("#import-report .notice")).to_contain_text(["Imported Zoë, Bo.", "text is damaged"])
    page.get_by_label("Search the gallery").fill("SEA")
    expect(page.locator(".tile:visible")).to_have_count(1)
    expect_picture(page.locator(".tile:visible"), 40)

    click(page, "Edit Zoë")
    click(page, "Add an alternate greeting")
    page.keyboard.insert_text("\nWipe your feet.")
    page.locator("summary", has_text="Lorebook").click()
    click(page, "Add an entry")
    page.keyboard.insert_text("gull, tern")
    field(page, "Content").fill("Birds nest here.")
    upload(page.get_by_label("Choose a picture"), "me.svg", b"<svg/>")
    expect(page.locator("#profile-top")).to_contain_text("not a PNG")
    open_tab(page, "Parameters")
    open_tab(page, "Characters")
    click(page, "Back to the gallery")
    click(page, "Go on editing")

    page.locator("#profile-bar summary").click()
    name, data = downloaded(page, lambda: click(page, "Export as Tavern PNG"))
    card, original = read_card(name, data), read_card("card.png", png_card())
    first, added = card.lorebook.entries
    assert (first, added.keys, added.content) == (original.lorebook.entries[0], ("gull", "tern"), "Birds nest here.")
    assert card.alternate_greetings == ("Shut the door.", "\nWipe your feet.")
    assert replace(card, lorebook=original.lorebook, alternate_greetings=original.alternate_greetings) == original
    assert (name, library.read("Zoë")) == ("Zoë.png", card)

    page.get_by_label("Remove this greeting").first.click()
    click(page, "Undo")
    expect(field(page, "Alternate greeting").first).to_have_value("Shut the door.")
    page.get_by_label("Remove this greeting").first.click()
    expect(page.get_by_text("Unsaved changes", exact=True)).to_be_visible()
    save(page)
    assert library.read("Zoë").alternate_greetings == ("\nWipe your feet.",)
    field(page, "Greeting").fill("Not kept")
    click(page, "Back to the gallery")
    click(page, "Discard")
    expect(page.locator(".tile:visible")).to_have_count(1)
    click(page, "Edit Zoë")
    expect(field(page, "Greeting")).to_have_value(original.greeting)
    field(page, "Greeting").fill("Ahoy, {{user}}.")
    click(page.locator("#profile-bar"), "Chat")
    expect(page.locator("#chat-tab").get_by_text("Ahoy, You.")).to_be_visible()

    chat = ChatPage(page)
    chat.press(0, "Next version")
    expect(chat.reply).to_have_text("Wipe your feet.")
    expect(page.get_by_role("radio", name="Chat-instruct")).to_be_checked()
    chat.constrain('root ::= " Aye" | " Nay"')
    chat.send("Is that a gull?")
    expect(chat.facts).to_contain_text("Grammar complete")
    library.remove("Zoë")
    chat.submit("Still there?")
    expect(chat.problem).to_contain_text("no character named")
    choose(page, "#character", "Bo")
    expect(chat.last.locator(".speaker")).to_have_text("Bo")
    expect(chat.rows.locator("small")).to_contain_text(["Bo", "Zoë"])
    page.get_by_role("radio", name="Chat", exact=True).check()
    chat.menu("Open the prompt in Notebook")
    transcript = r"^Bo: Wipe your feet\.\nYou: Is that a gull\?\nBo: (Aye|Nay)\nYou: Still there\?\nBo:$"
    expect(page.locator("#notebook-tab textarea").first).to_have_value(re.compile(transcript))


def test_a_new_chat_inherits_nobody_who_is_gone_and_old_replies_keep_their_speaker(visit, scripted_server, library):
    personas = PersonaLibrary(scripted_server.data / "personas")
    library.add(Character("Ada", greeting="Hello."))
    personas.add(UserPersona("Me"))
    chat = ChatPage(page := visit(scripted_server))
    speakers = page.locator("#messages .speaker")
    page.get_by_role("radio", name="Chat", exact=True).check()
    chat.box.fill("Nobody's reply")
    chat.menu("Add this text as the reply")
    expect(speakers).to_have_text(["Assistant"])
    choose(page, "#character", "Ada")
    expect(chat.texts).to_have_text(["Hello."])
    choose(page, "#persona", "Me")
    chat.box.fill("Hi")
    chat.menu("Add my message without a reply")
    expect(speakers).to_have_text(["Ada", "Me"])

    library.remove("Ada")
    personas.remove("Me")
    library.add(Character("Ada", nickname="Stranger"))
    click(page, "New chat")
    for picker in ("#character", "#persona"):
        expect(page.locator(f"{picker} input")).to_have_value("None")
    chat.constrain('root ::= " Aye"')
    chat.send("Anybody?")
    expect(chat.reply).to_have_text("Aye")
    for row, names in ((1, ["Ada", "Me"]), (2, ["Assistant"])):
        chat.rows.nth(row).locator(".title").click()
        expect(speakers).to_have_text(names)


def test_a_character_and_a_persona_are_created_and_removed(visit, scripted_server, library):
    older = library.add(Character(HOSTILE, "The first"))
    page = visit(scripted_server, "Characters")
    click(page, "New character")
    field(page, "Name").fill(HOSTILE)
    field(page, "Description").fill("</textarea>The second")
    upload(page.get_by_label("Choose a picture"), "me.jpg", picture("JPEG"))
    expect_picture(page.locator("#profile"), 40)
    expect(page.locator("#profile-bar h2")).to_have_text(HOSTILE)
    assert [library.read(name).description for name in library.names()] == ["The first", "</textarea>The second"]
    field(page, "Description").fill("Overwritten")
    page.get_by_role("button", name="Save", exact=True).dblclick()
    expect(page.locator("#profile-bar").get_by_text("Saved", exact=True)).to_be_visible()
    page.locator("#profile-bar summary").click()
    page.get_by_role("button", name="Text until").click()
    expect(field(page, "Description")).to_have_value("</textarea>The second")
    expect(page.locator("#profile-top .notice")).to_have_count(0)
    page.locator("#profile-bar summary").click()
    click(page, "Remove")
    expect(page.locator(".tile:visible")).to_have_count(1)
    assert library.names() == [older]
    click(page, "Undo")
    expect_picture(page.locator(".tile:visible"), 40)

    page.get_by_label("Your personas").check()
    click(page, "New persona")
    field(page, "Name").fill("Bo")
    field(page, "About you").fill("A sailor.")
    page.once("dialog", lambda leaving: leaving.accept())
    page.reload()
    wait_until_ready(page)
    open_tab(page, "Characters")
    expect(page.get_by_text("Unsaved changes", exact=True)).to_be_visible()
    save(page)
    assert PersonaLibrary(scripted_server.data / "personas").read("Bo") == UserPersona("Bo", "A sailor.")
