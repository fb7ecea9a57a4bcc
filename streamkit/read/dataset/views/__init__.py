"""Views: datasets that choose, split, weigh or pack the samples of another, by its catalog alone."""
