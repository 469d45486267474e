"""The limits that no flag changes."""

MAX_NAME_LENGTH = 200
# The URL and the headers. There is room for a query that names 1,024 rows in 200 letters each.
MAX_HEAD_BYTES = 2**18
# How long a refused client may go on sending before it is cut off.
LINGER_SECONDS = 30
# How long requests may go on after SIGTERM. Docker kills after 10 seconds.
SHUTDOWN_SECONDS = 8
