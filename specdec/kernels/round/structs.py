"""table.h's constants and structs for NumPy, read from that file so that each is written down once."""

import re
from pathlib import Path

import numpy as np

_HEADER = re.sub(r"//.*", "", Path(__file__).with_name("table.h").read_text())
_CONSTANTS = {name: int(value) for name, value in re.findall(r"constexpr int (\w+) = (\d+);", _HEADER)}
_SCALARS = {"u8": "u1", "short": "i2", "int": "i4", "u32": "u4", "u64": "u8", "float": "f4"}


def _read_structs() -> dict[str, np.dtype]:
    types = {name: np.dtype(code) for name, code in _SCALARS.items()}
    for struct, body in re.findall(r"struct (\w+) \{(.*?)\};", _HEADER, re.DOTALL):
        fields = []
        for kind, pointer, name, size in re.findall(r"(\w+)(\*?) (\w+)(?:\[(\w+)\])?;", body):
            fields.append(
                (name, np.int64 if pointer else types[kind], (int(_CONSTANTS.get(size, size)),) if size else ())
            )
        types[struct] = np.dtype(fields, align=True)
    return {name: dtype for name, dtype in types.items() if dtype.names}


STRUCTS = _read_structs()

MAX_NODES = _CONSTANTS["kMaxNodes"]
MAX_RUN = _CONSTANTS["kMaxRun"]
MAX_VIEWS = _CONSTANTS["kMaxViews"]
NGRAM_SIZES = _CONSTANTS["kNgramSizes"]
NUM_FEATURES = _CONSTANTS["kFeatures"]
HISTORY_ROWS = _CONSTANTS["kHistoryRows"]
NUM_PREDICTIONS = _CONSTANTS["kPredictions"]
