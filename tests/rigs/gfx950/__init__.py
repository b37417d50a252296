"""An emulator for the gfx950 assembly that Triton emits, in NumPy.

It follows our own reading of AMD's CDNA 4 manual and gives results only: no times, no wait-state hazards, and exact
division and transcendentals. It is strict where hardware might let a fault pass:
- every access is checked against its buffer or the LDS, and only results can be written;
- the waves of a workgroup run one after the other from barrier to barrier;
- a load to LDS lands only when it is waited for;
- registers, LDS and new outputs start with every bit set, which is NaN or -1.

To add an instruction, list it in a table of scalar.py, vector.py, conversions.py or matrix.py, or give it a function
under `@decodes`. decoding.py says what that function must do.
"""

from tests.rigs.gfx950.assembly import Unsupported
from tests.rigs.gfx950.hook import emulating
from tests.rigs.gfx950.memory import Fault

__all__ = ["Fault", "Unsupported", "emulating"]
