"""Pictures whose objects know their boxes."""
