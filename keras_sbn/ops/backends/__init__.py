"""What differs between backends. `portable` defines the interface; use it through `ops.backend`."""
