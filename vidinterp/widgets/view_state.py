"""A view's state (its settings, video and frame), read and set as a whole or through a URL."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import traitlets

from vidinterp.errors import InputError
from vidinterp.widgets.player import Player, create_synced_trait


class StatefulPlayer(Player):
    """A player whose settings are the traits that are tagged `setting`."""

    # The text of `video` and of each setting in the page's URL, or None for an initial value.
    address = create_synced_trait({})

    _cross_validation_lock: bool  # set by traitlets while it holds notifications
    _initial_values: dict[str, Any]
    _held_values: dict[str, Any] | None = None  # assigned within `hold_trait_notifications`
    _applied_values: Mapping[str, Any] = {}  # rendered, but their notifications are still to come

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # traitlets does not report an assignment of the current value, such as the same frame.
        if self._held_values is not None and name in ("frame", *self._list_state_names()):
            self._held_values[name] = getattr(self, name)

    @contextmanager
    def hold_trait_notifications(self) -> Iterator[None]:
        """Apply the block's assignments together at its end, or none of them if one is invalid."""
        if self._cross_validation_lock or not hasattr(self, "_initial_values"):
            with super().hold_trait_notifications():
                yield
            return
        previous_values = self._get_values() | {"frame": self.frame}
        values: dict[str, Any] = {}
        failure: BaseException | None = None
        try:
            with self.hold_sync(), super().hold_trait_notifications():
                self._held_values = values
                try:
                    yield
                except BaseException as error:  # It must pass traitlets only after the rollback.
                    failure = error
                # Assign the values again with their validators, which read the other traits.
                self._held_values, self._cross_validation_lock = None, False
                self._reset_values(previous_values)
                if failure := failure or next(iter(self._apply_values(values).values()), None):
                    self._apply_values(previous_values)
                self._applied_values = self._get_values()
        finally:
            self._applied_values = {}
        if failure:
            raise failure

    def _apply_values(self, values: Mapping[str, Any]) -> dict[str, Exception]:
        """Set the traits, render the page once, and return the errors of the invalid values."""
        raise NotImplementedError

    def _reset_values(self, values: Mapping[str, Any]) -> None:
        """Set traits without validation, and update their held notifications."""
        for name, value in values.items():
            if (current := getattr(self, name)) is not value:
                self._trait_values[name] = value
                self._notify_trait(name, current, value)

    def _list_state_names(self) -> list[str]:
        return [*self.trait_names(setting=True), "video"]

    def _get_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._list_state_names()}

    def _is_applied(self, name: str) -> bool:
        return name in self._applied_values and self._applied_values[name] == getattr(self, name)

    def _list_address_names(self) -> list[str]:
        names = self._list_state_names()
        return [name for name in names if self.trait_metadata(name, "in_address", True)]

    def _is_text(self, name: str) -> bool:
        return isinstance(self.traits()[name], traitlets.Unicode)

    def _format_address(self) -> dict[str, str | None]:
        address: dict[str, str | None] = {}
        for name in reversed(self._list_address_names()):
            value = getattr(self, name)
            if name != "video" and value == self._initial_values[name]:
                address[name] = None
            elif isinstance(value, str) and (self._is_text(name) or _parse_value(value) == value):
                address[name] = value
            else:
                address[name] = json.dumps(value, separators=(",", ":"), default=lambda v: v.item())
        return address

    def _parse_address(self, query: Mapping[str, str]) -> dict[str, Any]:
        """Return the values in `query`, without the parameters of other views."""
        names = self._list_address_names()
        values = {
            name: query[name] if self._is_text(name) else _parse_value(query[name])
            for name in (*names, "frame")
            if name in query
        }
        if values.keys() >= {"video", "frame"}:  # A page wrote it, and omitted the initial values.
            return {name: self._initial_values[name] for name in names} | values
        return values

    def _restore_address(self, query: Mapping[str, str]) -> str:
        """Show the state in `query`, and return a message about the values that were ignored."""
        values = self._parse_address(query)
        errors = self._apply_values(values) if values else {}
        if "from" in query:  # A link from another dashboard, whose values may not apply here.
            return ""
        return " ".join(
            f"Ignored {name} in the link: {error}"
            for name, error in errors.items()
            if name in query
        )


def _parse_value(text: str) -> Any:
    """Return the JSON value in `text`, with an array as a tuple, or else `text` itself."""
    with suppress(ValueError, RecursionError):
        value = text if text.strip() == "NaN" else json.loads(text)
        return tuple(value) if isinstance(value, list) else value
    return text


def try_set_trait(view: StatefulPlayer, name: str, value: Any) -> Exception | None:
    """Set a trait, or return the error for an invalid `value`."""
    try:
        setattr(view, name, value)
    except (InputError, traitlets.TraitError, TypeError, OverflowError) as error:
        return error
    return None
