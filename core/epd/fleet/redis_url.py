"""The --redis URL, whose password may have any character and must never be shown."""

import re
from urllib.parse import quote

# Up to the last @ before the options, which may have one of their own.
_USER_AND_PASSWORD = re.compile(r"^(rediss?://)((?:(?!\?\w+=).)*)@", re.IGNORECASE | re.DOTALL)


def escape_password(url: str) -> str:
    """A parser would take what follows a bare `/`, `?` or `#` in it for the host or the path."""
    return _USER_AND_PASSWORD.sub(lambda found: f"{found[1]}{quote(found[2], ':%')}@", url)
