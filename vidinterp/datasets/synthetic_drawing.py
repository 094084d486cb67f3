"""Drawing the synthetic dataset's backgrounds and actors, supersampled for antialiasing."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageColor, ImageDraw

_SUPERSAMPLING = 3
ACTOR_COLORS = ("#e4572e", "#f3a712", "#d6336c", "#f76707", "#9c36b5", "#e03131")
CREAM, NAVY = "#fff8ec", "#2b2d42"


class Canvas:
    """An image whose coordinates are in hundredths of its height."""

    def __init__(self, size: tuple[int, int]):
        self.image = Image.new("RGBA", (size[0] * _SUPERSAMPLING, size[1] * _SUPERSAMPLING))
        self.unit = self.image.height / 100
        self.width = self.image.width / self.unit
        self.context = ImageDraw.Draw(self.image)

    def draw_polygon(self, color: str, *xy: float) -> None:
        self.context.polygon([value * self.unit for value in xy], color)

    def draw_line(self, color: str, width: float, *xy: float) -> None:
        self.context.line([value * self.unit for value in xy], color, round(width * self.unit))

    def draw_oval(self, color: str, x: float, y: float, rx: float, ry: float | None = None) -> None:
        box = (x - rx, y - (ry or rx), x + rx, y + (ry or rx))
        self.context.ellipse([value * self.unit for value in box], color)

    def draw_box(self, color: str, radius: float, *xy: float) -> None:
        self.context.rounded_rectangle([v * self.unit for v in xy], radius * self.unit, color)

    def draw_sky(self, top: str, bottom: str) -> None:
        ramp = np.linspace(ImageColor.getrgb(top), ImageColor.getrgb(bottom), self.image.height)
        column = Image.fromarray(ramp.astype(np.uint8)[:, None])
        self.image.paste(column.resize(self.image.size, Image.Resampling.NEAREST))

    def draw_ridge(self, rng: Generator, color: str, y: float, scale: float, period: float) -> None:
        """Fill everything below a sum of sines around `y`."""
        x = np.linspace(0, self.width, 200)
        angle, phase = 2 * np.pi * x / period, rng.uniform(0, 2 * np.pi, 2)
        top = y + scale * (np.sin(angle + phase[0]) + 0.4 * np.sin(2.3 * angle + phase[1]))
        self.draw_polygon(color, 0, 100, *np.column_stack([x, top]).ravel(), self.width, 100)

    def draw_clouds(self, rng: Generator, color: str) -> None:
        for x in np.arange(10, self.width, 55):
            x, y, r = x + rng.uniform(0, 25), rng.uniform(12, 36), rng.uniform(3, 5)
            self.draw_box(color, r * 0.7, x - 3 * r, y - r * 0.7, x + 3 * r, y + r * 0.7)
            self.draw_oval(color, x - 0.7 * r, y - 0.8 * r, 1.2 * r)
            self.draw_oval(color, x + r, y - 0.5 * r, 0.9 * r)

    def downsample(self) -> Image.Image:
        return self.image.reduce(_SUPERSAMPLING)


def draw_meadow(canvas: Canvas, rng: Generator) -> None:
    canvas.draw_sky("#74b9ee", "#eaf6ff")
    canvas.draw_clouds(rng, "#ffffff")
    canvas.draw_ridge(rng, "#b5dcb0", 76, 3, 120)
    canvas.draw_ridge(rng, "#86c47f", 84, 2.5, 140)
    for x in rng.uniform(0, canvas.width, 6):
        r = rng.uniform(2.5, 4)
        canvas.draw_line("#6b5544", 0.9, x, 93, x, 86)
        canvas.draw_oval("#3f8f5b", x, 87 - r, r, 1.3 * r)
    canvas.draw_ridge(rng, "#5dab68", 91, 1, 160)


def draw_sea(canvas: Canvas, rng: Generator) -> None:
    canvas.draw_sky("#a5dcf0", "#fff3d6")
    canvas.draw_oval("#fffbe6", rng.uniform(20, canvas.width - 20), rng.uniform(15, 30), 8)
    canvas.draw_clouds(rng, "#f4fbff")
    for color, y, period in [("#6cc3d5", 52, 14), ("#43a9c9", 62, 22), ("#2b8cbe", 80, 32)]:
        canvas.draw_ridge(rng, color, y, period / 30, period)
    canvas.draw_ridge(rng, "#1d6fa5", 91, 1.5, 44)


def draw_reef(canvas: Canvas, rng: Generator) -> None:
    canvas.draw_sky("#35c0c7", "#0b4f7c")
    canvas.draw_ridge(rng, "#0f6488", 72, 6, 70)
    for x, y, r in rng.uniform((0, 5, 0.5), (canvas.width, 65, 1.4), (18, 3)):
        canvas.draw_oval("#9be3e6", x, y, r)
    for x, top in rng.uniform((0, 62), (canvas.width, 80), (14, 2)):
        ys = np.linspace(top, 95, 24)
        stem = np.column_stack([x + 1.2 * np.sin(ys / 2.5 + x), ys])
        canvas.draw_line(rng.choice(["#2fb380", "#1b8f74"]), 1.5, *stem.ravel())
    canvas.draw_ridge(rng, "#e8d5a3", 92, 1.5, 80)


def draw_mountains(canvas: Canvas, rng: Generator) -> None:
    canvas.draw_sky("#8f86d6", "#ffd9a8")
    canvas.draw_oval("#fff1cf", rng.uniform(20, canvas.width - 20), rng.uniform(52, 60), 10)
    canvas.draw_clouds(rng, "#e9cfe0")
    for color, y, period in [("#c79bb8", 68, 62), ("#9677ab", 79, 75), ("#5f5490", 91, 95)]:
        canvas.draw_ridge(rng, color, y, 5, period)


def draw_city(canvas: Canvas, rng: Generator) -> None:
    canvas.draw_sky("#141b41", "#5a4a8c")
    for x, y in rng.uniform(0, (canvas.width, 45), (40, 2)):
        canvas.draw_oval("#dfe3ff", x, y, 0.3)
    canvas.draw_oval("#fdf4d2", rng.uniform(20, canvas.width - 20), rng.uniform(12, 20), 5)
    for x in np.arange(0, canvas.width, 15):
        top = rng.uniform(30, 56)
        canvas.draw_box(rng.choice(["#252a57", "#2f3468"]), 0, x, top, x + 13.5, 75)
        for y in np.arange(top + 3, 68, 5):
            for left in x + np.array([2, 6, 10])[rng.random(3) < 0.45]:
                canvas.draw_box("#ffd98a", 0, left, y, left + 1.6, y + 2.2)
    canvas.draw_box("#3b3f58", 0, 0, 72, canvas.width, 100)
    for x in np.arange(0, canvas.width, 18):
        canvas.draw_line("#c9cbe0", 0.9, x, 92, x + 9, 92)


def draw_kite(canvas: Canvas, actor_color: str) -> None:
    canvas.draw_line(NAVY, 1.6, 50, 70, 46, 80, 53, 91)
    for x, y in [(46, 80), (53, 91)]:
        canvas.draw_polygon(actor_color, x - 7, y - 4, x + 7, y + 4, x + 7, y - 4, x - 7, y + 4)
    canvas.draw_polygon(actor_color, 50, 4, 80, 31, 50, 72, 20, 31)
    canvas.draw_polygon("#ffe066", 50, 4, 80, 31, 50, 31)
    canvas.draw_polygon("#ffe066", 50, 72, 20, 31, 50, 31)


def draw_boat(canvas: Canvas, actor_color: str) -> None:
    canvas.draw_line(NAVY, 2, 49, 8, 49, 74)
    canvas.draw_polygon("#ffffff", 47, 12, 47, 68, 14, 68)
    canvas.draw_polygon(actor_color, 52, 20, 52, 68, 84, 68)
    canvas.draw_polygon(NAVY, 10, 72, 90, 72, 76, 88, 20, 88)
    canvas.draw_polygon(actor_color, 10, 72, 90, 72, 86, 77, 13, 77)


def draw_fish(canvas: Canvas, actor_color: str) -> None:
    canvas.draw_polygon("#ffd43b", 34, 50, 8, 31, 14, 50, 8, 69)
    canvas.draw_polygon("#ffd43b", 42, 34, 48, 18, 70, 32)
    canvas.draw_oval(actor_color, 58, 50, 33, 22)
    canvas.draw_oval(CREAM, 60, 50, 4.5, 21)
    canvas.draw_oval(CREAM, 43, 50, 3.5, 18)
    canvas.draw_oval(CREAM, 77, 45, 5)
    canvas.draw_oval(NAVY, 78, 45, 2.6)


def draw_balloon(canvas: Canvas, actor_color: str) -> None:
    canvas.draw_line(NAVY, 1.2, 43, 74, 45, 85, 55, 85, 57, 74)
    canvas.draw_box("#7a5230", 2, 43, 83, 57, 94)
    canvas.draw_polygon(actor_color, 25, 53, 75, 53, 57, 76, 43, 76)
    for color, radius in [(actor_color, 31), (CREAM, 21), (actor_color, 9)]:
        canvas.draw_oval(color, 50, 36, radius, 31)


def draw_car(canvas: Canvas, actor_color: str) -> None:
    canvas.draw_polygon(actor_color, 20, 50, 31, 29, 62, 29, 77, 50)
    canvas.draw_polygon("#cfe8ff", 28, 47, 35, 34, 59, 34, 68, 47)
    canvas.draw_line(actor_color, 3, 47, 32, 47, 50)
    canvas.draw_box(actor_color, 7, 6, 47, 94, 68)
    canvas.draw_oval("#fff3bf", 89, 54, 3)
    for x in (27, 73):
        canvas.draw_oval("#14162b", x, 68, 9.5)
        canvas.draw_oval("#c9cbe0", x, 68, 4)
