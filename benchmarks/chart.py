"""The chart in docs/performance.md: a bar for each contestant at its best."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.figures import Figure, Finding, number

_WIDTH, _LINE = 720, 26
_LABELS, _LONGEST_BAR = 210, 440


def draw(panels: Mapping[str, Sequence[Finding]]) -> str:
    bests = {title: _best_of_each(findings) for title, findings in panels.items()}
    most = max(max(figure.samples) for figures in bests.values() for figure in figures)
    shapes, y = [], 4
    for title, figures in bests.items():
        y += _LINE
        shapes.append(f'<text x="12" y="{y}" font-weight="600">{title}: no-op jobs a second</text>')
        for figure in figures:
            y += _LINE
            shapes += _bar(figure, y, _LONGEST_BAR / most)
        y += _LINE // 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 4}"'
            ' font-family="system-ui, sans-serif" font-size="14" fill="#1f2933">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _best_of_each(findings: Sequence[Finding]) -> list[Figure]:
    figures = sorted((f for f in findings if isinstance(f, Figure)), key=lambda f: f.median)
    best = {figure.name.partition(",")[0]: figure for figure in figures}
    return sorted(best.values(), key=lambda figure: -figure.median)


def _bar(figure: Figure, y: int, scale: float) -> Iterator[str]:
    """The bar is the median, and the line across its end the range of the rounds."""
    low, high = (_LABELS + round(end(figure.samples) * scale) for end in (min, max))
    width = round(figure.median * scale)
    colour = "#0b7285" if figure.name.startswith("lowtide") else "#adb5bd"
    yield f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{figure.name}</text>'
    yield f'<rect x="{_LABELS}" y="{y - 14}" width="{width}" height="18" fill="{colour}"/>'
    yield f'<path d="M{low} {y - 5}H{high}" stroke="#1f2933"/>'
    yield f'<text x="{high + 6}" y="{y}">{number(figure.median)}</text>'
