"""Draws a confusion matrix. The picture grows with the classes, so that each name and count stays readable."""

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bert_engine.metrics.mistakes import Pair
from bert_engine.support.errors import printable

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_CLASSES, _LONGEST_NAME = 100, 40
_FONT, _MARGIN = 12, 8  # pixels
_RIGHT, _WRONG, _GRID = (20, 90, 170), (200, 30, 30), (228, 228, 228)


def draw(names: Sequence[str], pairs: Counter[Pair]) -> "Image":
    """A name has its row in classes.csv in front, since the font lacks some scripts."""
    import matplotlib
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), _FONT)
    totals, errors = Counter[str | None](), Counter[str | None]()
    for pair, count in pairs.items():
        totals[pair[0]] += count
        errors.update(dict.fromkeys(pair, count * (pair[0] != pair[1])))
    worst = set(sorted((name for name in names if name in errors), key=lambda name: -errors[name])[:_MOST_CLASSES])
    titles: dict[str | None, str] = {name: f"{at}  {_short(name)}" for at, name in enumerate(names, 1) if name in worst}
    titles |= {None: "(nothing)"} if None in errors else {}
    heading = "Rows: actual. Columns: predicted. Darker: more of the row."
    heading += f" The {len(worst)} classes with most mistakes." * (len(worst) < len(errors.keys() - {None}))
    cell = max(int(font.getlength(str(max(pairs.values(), default=0)))) + 6, 20 if len(titles) > 20 else 40)
    left = int(max(map(font.getlength, titles.values()), default=0)) + 2 * _MARGIN
    top, side = _FONT + 2 * _MARGIN, cell * len(titles)
    picture = Image.new(
        "RGB", (max(left + side, int(font.getlength(heading)) + _MARGIN) + _MARGIN, top + side + left), "white"
    )
    below = Image.new("RGB", (left, max(side, 1)), "white")
    for place, title in enumerate(titles.values()):
        ImageDraw.Draw(below).text((left - _MARGIN, (place + 0.5) * cell), title, "black", font, "rm")
    picture.paste(below, (0, top))
    picture.paste(below.rotate(90, expand=True), (left, top + side))
    pen = ImageDraw.Draw(picture)
    write = functools.partial(pen.text, font=font)
    write((_MARGIN, _MARGIN), heading, "black")
    for at in range(0, side + 1, cell):
        pen.line([(left + at, top), (left + at, top + side)], _GRID)
        pen.line([(left, top + at), (left + side, top + at)], _GRID)
    places = {name: place * cell for place, name in enumerate(titles)}
    for (actual, predicted), count in pairs.items():
        if actual in places and predicted in places:
            x, y, depth = left + places[predicted], top + places[actual], 0.1 + 0.9 * (count / totals[actual]) ** 0.5
            colour = tuple(round(255 + depth * (full - 255)) for full in (_RIGHT if actual == predicted else _WRONG))
            pen.rectangle([x + 1, y + 1, x + cell - 1, y + cell - 1], colour)
            write((x + cell / 2, y + cell / 2), str(count), "white" if depth > 0.6 else "black", anchor="mm")
    return picture


def _short(name: str) -> str:
    shown = printable(name)
    return shown if len(shown) <= _LONGEST_NAME else f"{shown[: _LONGEST_NAME - 1]}\N{HORIZONTAL ELLIPSIS}"
