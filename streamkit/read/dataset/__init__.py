"""Which samples a dataset has and how they are read: one immutable description, and its public class."""
