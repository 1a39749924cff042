ACTIONS: tuple[str, ...]
CONTEXTS: tuple[str | None, ...]
