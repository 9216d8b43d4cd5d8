# The compiled module, built from python/bindings. It is private, so its members are left untyped.
from typing import Any

def __getattr__(name: str) -> Any: ...
