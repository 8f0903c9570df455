"""Block sizes that suit an extent."""


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def fitting(size: int, most: int, least: int = 1) -> int:
    """The largest block that wastes little at the end of `size`."""
    block = min(most, max(least, power_of_two(size)))
    while block > max(least, 32) and -(-size // block) * block > 1.15 * size:
        block //= 2
    return block
