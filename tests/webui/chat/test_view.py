"""What the browser is sent of a reply that ends while it is being read."""

from types import SimpleNamespace

from modules.store.chat_records import ChatDraft, MessageBody, ReplyMetadata, SavedChat, SavedMessage
from modules.webui.chat.session import ActiveReply
from modules.webui.chat.view import ChatView

FINISHED = MessageBody("assistant", "Yes", facts=ReplyMetadata("finished"))


def snapshot_of(generation):
    chat = SavedChat(None, [SavedMessage(1, None, FINISHED, (1,))])
    snapshot = ChatView(chat, ActiveReply(1, generation), {}, {}).snapshot((), (), ChatDraft())
    return "Regenerate" in "".join(snapshot["html"].values()), snapshot["isGenerating"]


def test_a_reply_gets_its_buttons_only_once_it_is_saved():
    assert snapshot_of(SimpleNamespace(body=FINISHED, is_done=False)) == (False, True)
    assert snapshot_of(SimpleNamespace(body=FINISHED, is_done=True)) == (True, False)


def test_a_reply_that_ends_while_it_is_rendered_is_still_followed():
    class Ending:
        is_done = False

        @property
        def body(self):
            self.is_done = True
            return FINISHED

    assert snapshot_of(Ending()) == (False, True)
