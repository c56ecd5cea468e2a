"""Rounding sizes up, so that few graphs serve every length."""


def bucket(size: int, least: int) -> int:
    """A multiple of `least` among four sizes from one power of two to the next."""
    unit = max(least, 1 << max(0, (size - 1).bit_length() - 3))
    return max(1, -(-size // unit)) * unit
