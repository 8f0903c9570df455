"""Block sizes that suit an extent."""

RELOAD_COLUMNS = 48  # of a matmul's tile that take as long as its left operand
WORTH_DESCRIPTORS = 1 << 34  # multiply-adds; they take 40 µs or more, which hides the host's making of the descriptors


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def fitting(size: int, most: int, least: int = 1) -> int:
    """The largest block that wastes little at the end of `size`."""
    block = min(most, max(least, power_of_two(size)))
    while block > max(least, 32) and -(-size // block) * block > 1.15 * size:
        block //= 2
    return block


def matmul_width(cols: int, most: int) -> int:
    """Every tile loads the left operand again, so a few empty columns cost less than another tile."""
    widths = (width for width in (256, 128, 64, 32, 16) if width <= most)
    return min(widths, key=lambda width: -(-cols // width) * (width + RELOAD_COLUMNS))
