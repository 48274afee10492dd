"""All that is known of formats 1 and 2. What they stored is upgraded here as it is opened."""


def has_checksums(version: int) -> bool:
    return version >= 2
