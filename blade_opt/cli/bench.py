"""`blade-opt bench`."""

from blade_opt.cli.common import Model


def command(model: Model) -> None:
    """Time a model beside its peers."""
