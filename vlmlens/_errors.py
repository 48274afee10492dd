"""An error that the command line shows on several lines. This file imports nothing, so that --help stays quick."""


class ListedError(ValueError):
    """A heading, and a line for each case of it."""

    @property
    def lines(self) -> list[str]:
        return str(self).splitlines()
