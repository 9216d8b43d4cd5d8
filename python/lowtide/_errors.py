"""The one exception type that lowtide adds."""


class BudgetError(RuntimeError):
    """A budget cannot be met. `parts` maps what takes the space to its bytes, which add up to `floor_bytes`."""

    __module__ = "lowtide"

    def __init__(
        self, message: str, budget_bytes: int = 0, floor_bytes: int = 0, parts: dict[str, int] | None = None
    ) -> None:
        super().__init__(message)
        self.budget_bytes = budget_bytes
        self.floor_bytes = floor_bytes
        self.parts = parts or {}
