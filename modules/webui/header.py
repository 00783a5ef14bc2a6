"""The routes behind the page's header: the state of the model in use, and the list from which another is chosen."""

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from modules.api.access import identity_of
from modules.contracts.errors import GramaryeError
from modules.serving.services import Services
from modules.webui.chat.model import ChatModel, model_choices, stored_name
from modules.webui.chat.session import ChatKey, ChatSessions
from modules.webui.markup import notice, render


class HeaderRoutes:
    def __init__(self, services: Services, sessions: ChatSessions) -> None:
        self._services = services
        self._sessions = sessions
        self.router = router = APIRouter(include_in_schema=False)
        router.get("/page/status")(self.status)
        router.get("/page/model-choices")(self.choices)

    async def status(self, request: Request, chat: str = "") -> Response:
        """Returns the state of the chat's model, or with no chat, that of the main model, which the other tabs use."""
        identity, main = identity_of(request.scope), self._services.host.status()
        try:
            model = await self._sessions.model_of(ChatKey(identity.user, chat)) if chat else self._sessions.model()
            note = ""
        except GramaryeError as error:  # A damaged database must not look like a server that is down.
            model, note = self._sessions.model(), notice(error.message)
        state = await model.availability()
        substitute = stored_name(main) if main.info and main.purpose == "generation" else ""
        return JSONResponse(
            {
                "state": state,
                "html": render("chat_models", "state", _shown_name(model), state),
                "note": note or render("chat_models", "note", model.name, state, substitute).strip(),
            }
        )

    async def choices(self, request: Request, chat: str = "", rescans: bool = True) -> Response:
        identity = identity_of(request.scope)
        current = _shown_name(await self._sessions.model_of(ChatKey(identity.user, chat)))
        choices = await model_choices(self._services.host, self._services.inventory, rescans=rescans)
        html = render("chat_models", "choices", choices, current, identity.is_owner)
        return JSONResponse({"html": html, "isComplete": choices.is_final})


def _shown_name(model: ChatModel) -> str:
    return model.name or stored_name(model.status())
