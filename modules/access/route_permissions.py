"""Who may call each route. One that is not declared here cannot be reached, whatever a library adds."""

import re

from starlette.routing import compile_path

from modules.contracts.users import Permission

_DECLARED = {
    Permission.PUBLIC: ("/health", "/login"),
    Permission.USER: (
        *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
        *("/v1/embeddings", "/v1/engines/{model:path}/embeddings", "/v1/grammar/check"),
        *("/v1/models", "/v1/models/{name:path}", "/v1/internal/health", "/v1/internal/model/info"),
        *("/v1/internal/encode", "/v1/internal/decode", "/v1/internal/token-count", "/v1/internal/logits"),
        *("/v1/internal/chat-prompt", "/v1/internal/stop-generation"),
        *("/metrics", "/openapi.json", "/docs", "/docs/oauth2-redirect", "/docs/static/{path:path}"),
        *("/logout", "/page/status", "/page/static/{name}", "/page/uploads", "/page/downloads/{ticket}"),
        *("/page/avatars/{kind}/{name}", "/page/chats", "/page/chats/{chat_id}", "/page/user.js"),
        *("/page/notebook/draft", "/page/notebook/replies/{ticket}", "/page/notebook/replies/{ticket}/stop"),
        *("/page/extract/progress", "/page/extract/results/{suffix}"),
        # What the page needs of Gradio. Its handlers check their own permission.
        *("/", "/config", "/theme.css", "/favicon.ico", "/manifest.json", "/assets/{path:path}", "/static/{path:path}"),
        *("/svelte/{path:path}", "/gradio_api/info", "/gradio_api/app_id", "/gradio_api/heartbeat/{session_hash}"),
        *("/gradio_api/run/{api_name}", "/gradio_api/queue/join", "/gradio_api/queue/data", "/gradio_api/cancel"),
    ),
    Permission.OWNER: (
        *("/v1/internal/model/list", "/v1/internal/model/load", "/v1/internal/model/unload"),
        *("/v1/internal/lora/list", "/v1/internal/lora/load", "/v1/internal/lora/unload"),
        "/page/models/version",
    ),
}


class RoutePermissions:
    def __init__(self) -> None:
        self.by_template: dict[str, Permission] = {}
        self._patterns: list[tuple[str, re.Pattern[str], Permission]] = []
        for permission, templates in _DECLARED.items():
            for template in templates:
                self.declare(template, permission)

    def declare(self, template: str, permission: Permission) -> None:
        self.by_template[template] = permission
        self._patterns.append((template, compile_path(template)[0], permission))

    def withdraw(self, prefix: str) -> None:
        self._patterns = [entry for entry in self._patterns if not entry[0].startswith(prefix)]
        self.by_template = {template: permission for template, _, permission in self._patterns}

    def needed_for(self, path: str) -> Permission | None:
        """The strictest, where several fit. None if it is not declared."""
        found = [permission for _, pattern, permission in self._patterns if pattern.fullmatch(path)]
        return max(found, key=list(Permission).index, default=None)
