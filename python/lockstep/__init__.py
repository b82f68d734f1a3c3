"""The parts of Lockstep that need the Python ecosystem's own libraries.

Importing the package imports none of them.
"""

from lockstep.errors import Error

__all__ = ["Error"]
