"""Ways in which a kernel goes wrong, as changes to a right gradient."""


def _zeroed(gradient, rows):
    gradient = gradient.clone()
    gradient[rows] = 0
    return gradient


def _one_bad_row(gradient):
    """A row of ordinary size, half as large again. Among thousands it hardly moves the norm."""
    sizes = gradient.float().norm(dim=1)
    gradient = gradient.clone()
    gradient[(sizes - sizes.square().mean().sqrt()).abs().argmin()] *= 1.5
    return gradient


FAULTS = {
    "zeros": lambda gradient: _zeroed(gradient, slice(None)),
    "a dropped tile": lambda gradient: _zeroed(gradient, slice(-128, None)),
    "a wrong scale": lambda gradient: gradient * 1.08,
    "one bad row": _one_bad_row,
    "NaN": lambda gradient: gradient / _zeroed(gradient, 3) * gradient,
}
