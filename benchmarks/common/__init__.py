"""What the measures share: data, contenders, a slow link and the report."""
