"""What exists for scripts that were written for mosaicml-streaming."""
