"""What the model is told of a saved chat."""

from modules.contracts.generation import ChatFormat
from modules.conversation.participants import Participants
from modules.conversation.prompt import render_prompt, without_oldest_turns
from modules.store.character import Character
from modules.store.chat_records import ChatSetup, MessageBody

FORMAT = ChatFormat("{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}")


def chat_of(participants, *said):
    return participants.chat([MessageBody(*pair) for pair in said], None, {})


def text_of(chat):
    return render_prompt(FORMAT, chat).text


def test_an_instruct_prompt_alternates_and_an_unanswered_message_can_be_dropped():
    said = [("assistant", "greeting"), ("user", "too long"), ("assistant", ""), ("user", "short")]
    chat = chat_of(Participants(ChatSetup(system_prompt="rules")), *said)
    assert text_of(chat) == "s:rules|u:too long\n\nshort|"
    assert text_of(without_oldest_turns(chat)) == "s:rules|u:short|"


def test_a_story_with_no_user_in_it_loses_its_start_but_not_its_system_prompt():
    participants = Participants(ChatSetup("chat", system_prompt="Be {{char}}."), Character("Ada"))
    chat = chat_of(participants, ("assistant", "One"), ("assistant", "Two"))
    assert text_of(without_oldest_turns(chat)) == "Be Ada.\n\nAda: Two\nAda:"
