"""A reply with thoughts and a tool call in a format that the page has never heard of, in Chromium."""

from playwright.sync_api import expect

from tests.support.chat_page import ChatPage
from tests.support.chat_templates import STYLES
from tests.support.scripted_loader import script, write_scripted_model

TURN = "<|over|><|turn|>assistant\n"
CALL = "\n\n<use>\n<tool=calculate>\n<arg=expression>\n6*7\n</arg>\n</tool>\n</use>\n"


def test_thoughts_stay_out_of_the_answer_through_a_call(visit, start_server, scripted_model, tmp_path):
    model = write_scripted_model(tmp_path / "model", template=STYLES["tagged"])
    server = start_server("--model", model, "--loader", "scripted", "--ctx-size", "8192", "--extensions", "chat_tools")
    chat = ChatPage(visit(server))
    chat.page.locator("#picked-tools").get_by_label("calculate").check()
    chat.page.locator("#start-with textarea").fill("<ponder>")
    # The model goes by its place in this text, so it answers well only if each prompt holds all that came before.
    first = f"{TURN}<ponder>\nMultiply.\n</ponder>\n\n{CALL}<|over|><|turn|>tool\n42"
    second = f"{TURN}<ponder>\nDone.\n</ponder>\n\nIt is 42.<|over|>"
    chat.send(script(first + second))
    expect(chat.reply).to_have_text("It is 42.")
    expect(chat.last.locator(".call.done")).to_contain_text("6*7")
    chat.last.get_by_text("Reasoning").click()
    expect(chat.last.locator(".reasoning")).to_have_text("Reasoning Multiply. Done.")
