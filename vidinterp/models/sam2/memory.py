"""The state of SAM 2 while it follows an object, which has a bounded size."""

from typing import NamedTuple

# Including the labeled frame. SAM 2 has 7, and attention's cost is proportional to their number.
FRAME_COUNT = 3
POINTER_COUNT = 16


class Window(NamedTuple):
    """A rectangle of the token grid, whose cells are 16 pixels wide. It may exceed the grid."""

    top: int
    left: int
    bottom: int
    right: int

    def get_slices(self, scale: int = 1) -> tuple[slice, slice]:
        """Return the rows and columns in a grid that is `scale` times as fine."""
        top, left, bottom, right = (scale * edge for edge in self)
        return slice(top, bottom), slice(left, right)


WHOLE_FRAME = Window(0, 0, 1024, 1024)


class Memory[T](NamedTuple):
    """The labeled frame's entry, followed by those of the latest frames, newest first."""

    frames: tuple[T, ...] = ()  # the tokens of each frame's window
    pointers: tuple[T, ...] = ()
    windows: tuple[Window, ...] = ()
    label_age: int = 0  # in frames, at the next step

    def add_frame(self, tokens: T, pointer: T, window: Window = WHOLE_FRAME) -> "Memory[T]":
        """Return the memory after one more frame. The first one is the labeled frame."""
        return Memory(
            _insert_entry(self.frames, tokens, FRAME_COUNT),
            _insert_entry(self.pointers, pointer, POINTER_COUNT),
            _insert_entry(self.windows, window, FRAME_COUNT),
            self.label_age + 1,
        )


def _insert_entry[T](entries: tuple[T, ...], entry: T, max_count: int) -> tuple[T, ...]:
    return (*entries[:1], entry, *entries[1:])[:max_count]
