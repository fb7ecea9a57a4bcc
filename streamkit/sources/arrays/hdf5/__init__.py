"""HDF5 files: arrays with a sample in each row, or a group or an array for each sample."""
