"""The one lock of scan."""

import threading

# It guards the caches, and Dynamo, which keeps some of its state for the whole process.
planning = threading.RLock()
