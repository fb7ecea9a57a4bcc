"""Where a run stands, and the public class that serves batches from there."""
