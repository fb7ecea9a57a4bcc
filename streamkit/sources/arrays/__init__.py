"""Files that hold a block of samples: numpy's and torch's arrays, HDF5, and mosaic's shards."""
