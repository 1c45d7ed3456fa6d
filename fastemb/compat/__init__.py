"""Other systems' interfaces on fastemb's tables: import ``compat.tpu`` or ``compat.mxrec``."""
