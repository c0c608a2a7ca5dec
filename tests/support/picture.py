"""Draws docs/demo.svg from a run of the demo: `python -m tests.support.picture`."""

import subprocess
import sys
from pathlib import Path
from xml.sax.saxutils import escape

_LINE, _MARGIN, _WIDTH = 17, 16, 820


def draw(lines: list[str]) -> str:
    texts = (
        f'<text x="{_MARGIN}" y="{_MARGIN + _LINE * row}" fill="{_colour(line)}">'
        f"{escape(line)}</text>"
        for row, line in enumerate(lines, start=1)
        if line
    )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" '
            f'height="{2 * _MARGIN + _LINE * len(lines) + 6}" font-family="monospace" '
            'font-size="13" xml:space="preserve" style="white-space: pre">',
            '<rect width="100%" height="100%" rx="6" fill="#1e1e1e"/>',
            *texts,
            "</svg>\n",
        ]
    )


def _colour(line: str) -> str:
    return "#7ec699" if line.startswith(("$ ", "gpu-4 logs")) else "#dddddd"


if __name__ == "__main__":
    demo = subprocess.check_output([sys.executable, "-m", "plugin", "demo"], text=True)
    part = demo[demo.index("$ gpu-dra claims") : demo.index("An administrator resets")]
    Path(__file__).parents[2].joinpath("docs/demo.svg").write_text(draw(part.strip().splitlines()))
