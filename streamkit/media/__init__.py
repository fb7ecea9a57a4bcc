"""Image files, for reading and writing: their pixels, pages, orientation and size."""
