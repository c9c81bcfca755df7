"""The `documents` part: `foveal convert` against docling, a text layer as a prediction, and memory over many pages."""

MODEL = "ibm-granite/granite-docling-258M"
ROWS = ("convert", "prediction", "memory")
