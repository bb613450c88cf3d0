"""The one lock of scan."""

import threading

# Dynamo and dispatch modes keep some of their state for the whole process.
planning = threading.RLock()
