"""Files saved by released versions. Never rewrite one: a new format gets a new file."""
