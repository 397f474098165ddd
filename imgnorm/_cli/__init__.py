"""The ``imgnorm`` command.

``main`` parses the arguments, and calls ``run`` in the module that has the command's name: ``fit``,
``apply`` or ``show``. Each returns the text to print, or raises an error that becomes one line.
"""
