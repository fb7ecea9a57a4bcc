"""Which samples an upload writes, to which split and in which jobs."""
