"""Bounds on what a file may ask of the importer. Real models lie well within them."""

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # the last one whose operator documents the handlers were written against

MAX_SUBGRAPH_DEPTH = 30  # about what protobuf can parse
MAX_NESTING = 64  # subgraphs and function calls inside each other
MAX_NODES = 500_000  # once every local function is expanded
MAX_FOLDED_ELEMENTS = 128  # a larger value is computed when the model runs, not when it is loaded
