"""Markdown tables, printed a row at a time."""


def number(value):
    """Three significant digits, with no exponent for a large value."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".rstrip(".")


def _cell(value):
    if isinstance(value, float):
        return number(value)
    return f"{value:,}" if isinstance(value, int) else str(value).replace("|", r"\|")


def row(*cells):
    print(f"| {' | '.join(map(_cell, cells))} |", flush=True)


def heading(*columns):
    print()
    row(*columns)
    print(f"{'|---' * len(columns)}|", flush=True)


def section(title):
    print(f"\n### {title}", flush=True)
