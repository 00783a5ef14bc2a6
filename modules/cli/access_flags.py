"""The flags that say who may reach the server."""

from argparse import SUPPRESS
from pathlib import Path
from typing import Any

from modules.cli.flag_types import within


def add_access_flags(group: Any) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    group.add_argument("--share", action="store_true", help="Open a public link to the page and the API.")
    group.add_argument("--public-api", dest="share", action="store_true", help="The same as --share.")
    group.add_argument("--gradio-auth", metavar="NAME:PASSWORD", nargs="+", help="Accounts. The first is the owner.")
    group.add_argument("--gradio-auth-path", metavar="FILE", type=Path, help="Accounts, one on each line.")
    group.add_argument(
        "--api-key", metavar="KEY", action="append", default=[], help="A key for the API; may be given several times."
    )
    group.add_argument("--admin-key", metavar="KEY", help="The owner's key. Without it, the first --api-key is that.")
    group.add_argument(
        "--guest-quota",
        metavar="MIB",
        type=within(1, 10**9),
        default=256,
        help="What each account but the owner's may store (default 256).",
    )
    group.add_argument("--no-auth", action="store_true", help="No login, though other machines can reach the server.")
    group.add_argument("--multi-user", action="store_true", help=SUPPRESS)  # Accounts are always kept apart.
    group.add_argument(
        "--allowed-hosts", metavar="HOST", help="Names of your own tunnel or proxy; * matches.", **several
    )
    group.add_argument("--allowed-origins", metavar="ORIGIN", help="Web pages that may call the API.", **several)
    group.add_argument("--ssl-certfile", metavar="FILE", type=Path, help="Serve HTTPS with this certificate.")
    group.add_argument("--ssl-keyfile", metavar="FILE", type=Path, help="Its key, if that is in a file of its own.")
    group.add_argument("--subpath", default="", help="The path under which a proxy serves it, such as /llm.")
