"""Tables for the terminal."""


def print_table(lines: list[list[str]], left: int = 1) -> None:
    """The first `left` columns are flush left, and the rest flush right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = [cell.ljust(widths[at]) if at < left else cell.rjust(widths[at]) for at, cell in enumerate(line)]
        print("  ".join(cells).rstrip())
