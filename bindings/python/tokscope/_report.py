"""The outcome of `verify` and `diff`."""

from __future__ import annotations

import html
from dataclasses import dataclass, fields
from typing import Any, Literal


@dataclass(frozen=True)
class Failure:
    """An operation that is wrong."""

    hook: str
    tensor: str | None
    """Its name among your arrays."""
    token: int
    error: float
    limit: float
    cause: str | None
    """The mistake that would give these values, if one is known."""
    detail: str
    check: Literal["reference", "kernel"] | None
    """Which check of `verify` found it."""


class Report:
    """A verdict. It prints as the command's table, and a notebook shows its page."""

    def __init__(self, data: dict[str, Any], text: str, page: str) -> None:
        self.data = data
        """All that the command's `--json` prints."""
        self.text = text
        self.html = page
        """A whole page, which needs no other file."""
        self.verdict: Literal["pass", "fail"] = data["verdict"]
        self.passed: bool = self.verdict == "pass"
        self.partial: bool = data["partial"]
        """Whether a class of faults could not have shown. `unchecked` says which."""
        self.unchecked: list[str] = data["unchecked"]
        self.failures = [
            Failure(**{field.name: found.get(field.name) for field in fields(Failure)})
            for found in data["failure_details"]
        ]
        self.first_failure = self.failures[0] if self.failures else None
        self.hooks: list[dict[str, Any]] = data["hooks"]
        """Each hook's error and limit, as rows that pandas takes."""

    def assert_passes(self, *, strict: bool = False) -> None:
        """Raises AssertionError with the report's text. With `strict`, a partial pass does too."""
        __tracebackhide__ = True
        if not self.passed or (strict and self.partial):
            reason = "the pass is only partial" if self.passed else "the verdict is a failure"
            where = f" at {self.first_failure.hook}" if self.first_failure else ""
            raise AssertionError(f"{reason}{where}\n{self.text}")

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        # In a frame, since the page's styles would otherwise apply to the whole notebook.
        style = "width: 100%; height: 36rem; border: 1px solid #ddd; resize: vertical"
        page = html.escape(self.html)
        return f'<iframe title="Report" sandbox style="{style}" srcdoc="{page}"></iframe>'
