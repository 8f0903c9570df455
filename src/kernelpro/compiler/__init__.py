"""The built-in coder: a fusing compiler whose plans the search changes one move at a time."""

from kernelpro.compiler.backends import MOVES
from kernelpro.compiler.candidates import Compiler
from kernelpro.compiler.tuning.moves import Move

__all__ = ["MOVES", "Compiler", "Move"]
