"""The routes of the Account dialog, where users change their password and the owner manages users and API keys."""

import asyncio
import shutil

from fastapi import APIRouter, Request
from pydantic import BaseModel
from starlette.responses import JSONResponse, Response

from modules.api.access import AccessPolicy, identity_of
from modules.api.account_editor import MIN_PASSWORD_CHARACTERS, AccountEditor
from modules.api.endpoints import read_body
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import Identity
from modules.webui.context import PageContext
from modules.webui.extract.runs import Runs
from modules.webui.login import set_login_cookies
from modules.webui.markup import render


class _AccountForm(BaseModel):
    """The fields of all the dialog's forms."""

    user: str = ""  # A user's id.
    name: str = ""
    password: str = ""
    repeated_password: str | None = None
    current_password: str = ""
    leftover: str = ""
    label: str = ""


class AccountRoutes:
    """These are plain routes, not Gradio events, because they set cookies and must not slow the page's load."""

    def __init__(self, policy: AccessPolicy, context: PageContext, extractions: Runs) -> None:
        self._policy = policy
        self._context = context
        self._extractions = extractions
        self._editor = AccountEditor(policy.accounts, context.services.data, self._stop_work, self._erase_data)
        self.router = router = APIRouter(prefix="/page", include_in_schema=False)
        router.get("/account")(self.show)
        router.post("/account/create")(self.create_owner)
        router.post("/account/password")(self.change_password)
        router.post("/users/add")(self.add_user)
        router.post("/users/password")(self.reset_password)
        router.post("/users/remove")(self.remove_user)
        router.post("/users/erase")(self.erase_leftover)
        router.post("/keys/add")(self.add_key)
        router.post("/keys/remove")(self.remove_key)

    async def show(self, request: Request) -> Response:
        if self._policy.accounts.is_disabled:
            return JSONResponse({"html": render("accounts", "disabled")})
        return await self._dialog(identity_of(request.scope))

    async def create_owner(self, request: Request) -> Response:
        form = await _read_form(request)
        identity = await self._editor.create_owner(form.name, form.password, form.current_password)
        self._policy.origin_policy.refuses_proxies = False
        return await self._with_new_login(request, identity, "Your account is ready.")

    async def change_password(self, request: Request) -> Response:
        form, user = await _read_form(request), identity_of(request.scope).user
        identity = await self._editor.change_password(user, form.password, form.current_password)
        return await self._with_new_login(
            request, identity, "Your password is changed, and other browsers are logged out."
        )

    async def add_user(self, request: Request) -> Response:
        form = await _read_form(request)
        name = await self._editor.add_user(form.name, form.password, form.leftover)
        return await self._dialog(identity_of(request.scope), users=f"{name} can log in now.")

    async def reset_password(self, request: Request) -> Response:
        form = await _read_form(request)
        name = await self._editor.reset_password(form.user, form.password)
        return await self._dialog(identity_of(request.scope), users=f"{name} is logged out, and has the new password.")

    async def remove_user(self, request: Request) -> Response:
        name = await self._editor.remove_user((await _read_form(request)).user)
        return await self._dialog(identity_of(request.scope), users=f"{name} is removed. The chats and files are kept.")

    async def erase_leftover(self, request: Request) -> Response:
        await self._editor.erase_leftover((await _read_form(request)).user)
        return await self._dialog(identity_of(request.scope), users="The chats and files are erased.")

    async def add_key(self, request: Request) -> Response:
        key = await self._editor.add_key((await _read_form(request)).label)
        return await self._dialog(identity_of(request.scope), new_key=key)

    async def remove_key(self, request: Request) -> Response:
        await self._editor.remove_key((await _read_form(request)).label)
        return await self._dialog(identity_of(request.scope), keys="The key no longer works.")

    async def _with_new_login(self, request: Request, identity: Identity, outcome: str) -> Response:
        # The cookie is signed before the next await, so it is tied to the password that this user has just set.
        cookies = Response()
        set_login_cookies(cookies, self._policy, request, identity)
        response = await self._dialog(identity, own=outcome)
        for cookie in cookies.headers.getlist("set-cookie"):
            response.headers.append("set-cookie", cookie)
        return response

    async def _dialog(self, identity: Identity, **outcomes: str) -> Response:
        """`outcomes` maps a section of the dialog to the message that says what has just happened there."""
        listed = await self._editor.listed() if identity.is_owner else None
        own = self._editor.account_of(identity.user)
        html = render("accounts", "dialog", own, listed, self._policy.accounts.given, outcomes, MIN_PASSWORD_CHARACTERS)
        return JSONResponse({"html": html, "name": identity.name})

    async def _stop_work(self, user: str) -> None:
        services = self._context.services
        await self._context.generations.stop_all_of(user)
        if not user.startswith("key:"):  # An API key shares the owner's data folder, and the owner's runs must go on.
            await self._extractions.cancel_all_in(services.data.of(user).extraction)
        services.host.stop_replies(user)

    async def _erase_data(self, user: str) -> None:
        await asyncio.to_thread(self._context.database.erase_user, user)
        if (folder := self._context.services.data.of(user).root).exists():
            await asyncio.to_thread(shutil.rmtree, folder)


async def _read_form(request: Request) -> _AccountForm:
    form = await read_body(request, _AccountForm)
    if form.repeated_password not in (None, form.password):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The two new passwords differ. Type them again.", "password")
    return form
