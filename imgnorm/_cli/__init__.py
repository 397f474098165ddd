"""The ``imgnorm`` command."""
