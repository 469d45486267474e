"""Private tensor maths, and the only place that names a backend."""
