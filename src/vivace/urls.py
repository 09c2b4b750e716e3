"""Telling a URL from a path, and keeping its credentials out of everything that is printed or saved."""

import re

SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# A password may hold an unescaped / or @, so it runs to the last @. A port followed by a path is no password.
LOGIN = re.compile(r"(?<=://)(?P<user>[^/\s:]*)(?:(?P<password>:(?!\d+/)\S*))?@")
SIGNED = re.compile(rf"({SCHEME.pattern}[^\s?]*)\?[^\s'\")]*")
# A login whose end cannot be told: it holds a space, or starts as a port does, or an @ follows in the path.
UNCLEAR = re.compile(r"[^:]+://[^/:]*:([^@]*\s[^@]*@|\d+/[^/@]*@|[^@]*@.*/.*@)")
# In these, the name before the @ is a user or a container, and no secret.
NAMED = ("sftp://", "ssh://", "ftp://", "abfs://", "abfss://", "az://", "oci://", "hf://")


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(SCHEME.match(source))


def redact(text: str) -> str:
    """The text, with each URL in it stripped of its password, token and query string."""

    def public(login: re.Match[str]) -> str:
        return f"{login['user']}@" if text[: login.start()].lower().endswith(NAMED) else ""

    return SIGNED.sub(r"\1", LOGIN.sub(public, text)) if "://" in text else text
